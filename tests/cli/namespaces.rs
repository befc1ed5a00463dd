//! The filters of `dump` and `export`.

use oplog_spool::bson::{Document, doc};

use crate::common::*;

/// A spool of `entries`, each with the `ts` of its sequence number.
fn spool_of(entries: impl IntoIterator<Item = Document>) -> Scratch {
    let mut documents = Vec::new();
    for (mut entry, seq) in entries.into_iter().zip(1..) {
        entry.insert("ts", ts(seq));
        documents.push(entry.to_vec().unwrap());
    }
    Scratch::holding(&documents)
}

fn insert(ns: &str) -> Document {
    doc! { "op": "i", "ns": ns }
}

fn command(database: &str, o: Document) -> Document {
    doc! { "op": "c", "ns": format!("{database}.$cmd"), "o": o }
}

#[track_caller]
fn assert_chosen(scratch: &Scratch, options: &str, seqs: &[u64]) {
    let run = scratch.run(&format!("dump --ns {options}")).quiet();
    assert_eq!(run.dumped(), seqs, "{options}");
}

#[test]
fn it_chooses_a_database_or_a_collection_and_its_transactions() {
    let scratch = spool_of([
        insert("shop.orders"),
        insert("shop.orders.old"),
        insert("shopping.orders"),
        command("admin", doc! { "applyOps": [insert("shop.orders")] }),
        insert("shop.users"),
    ]);
    assert_chosen(&scratch, "shop", &[1, 2, 4, 5]);
    assert_chosen(&scratch, "shop.orders", &[1, 4]);
    assert_chosen(&scratch, "shop.orders --tail 1", &[4]);
    assert_chosen(&scratch, "shop.orders --tail 9", &[1, 4]);
}

#[test]
fn a_time_series_collection_has_its_buckets_and_its_definition() {
    let scratch = spool_of([
        command("a", doc! { "create": "system.buckets.w" }),
        doc! { "op": "i", "ns": "a.system.views", "o": { "_id": "a.w" } },
        doc! { "op": "i", "ns": "a.system.views", "o": { "_id": "a.v" } },
        insert("a.system.buckets.w"),
        insert("a.system.buckets.ww"),
        insert("b.system.buckets.w"),
    ]);
    assert_chosen(&scratch, "a.w", &[1, 2, 4]);
    assert_chosen(&scratch, "a.system.buckets.w", &[1, 4]);
}

#[test]
fn a_collection_has_the_commands_that_change_it() {
    let nested = command(
        "admin",
        doc! { "applyOps": [command("a", doc! { "create": "c" })] },
    );
    let scratch = spool_of([
        command("a", doc! { "drop": "c" }),
        command("a", doc! { "drop": "d" }),
        command("b", doc! { "drop": "c" }),
        command("a", doc! { "createIndexes": "c", "name": "d" }),
        command("a", doc! { "renameCollection": "a.c", "to": "a.d" }),
        command("b", doc! { "renameCollection": "b.x", "to": "a.c" }),
        command("admin", doc! { "applyOps": [nested] }),
        command("a", doc! { "dropDatabase": 1 }),
        command("b", doc! { "dropDatabase": 1 }),
    ]);
    assert_chosen(&scratch, "a.c", &[1, 4, 5, 6, 7, 8]);
    assert_chosen(&scratch, "a.d", &[2, 5, 8]);
    assert_chosen(&scratch, "a", &[1, 2, 4, 5, 6, 7, 8]);
}

#[test]
fn a_prepared_transaction_is_shown_with_its_outcome() {
    let in_session = |id, o| {
        let mut entry = command("admin", o);
        entry.insert("lsid", doc! { "id": id });
        entry
    };
    let scratch = spool_of([
        in_session(1, doc! { "applyOps": [insert("a.c")], "prepare": true }),
        in_session(2, doc! { "applyOps": [insert("a.d")], "prepare": true }),
        in_session(2, doc! { "commitTransaction": 1 }),
        in_session(1, doc! { "abortTransaction": 1 }),
        in_session(1, doc! { "applyOps": [insert("a.d")] }),
    ]);
    assert_chosen(&scratch, "a.c", &[1, 4]);
    assert_chosen(&scratch, "a.d", &[2, 3, 5]);
}

#[test]
fn a_change_event_is_chosen_by_its_ns() {
    let scratch = spool_of([
        doc! { "operationType": "insert", "ns": { "db": "a", "coll": "c" } },
        doc! { "operationType": "insert", "ns": { "db": "a", "coll": "d" } },
        doc! { "operationType": "dropDatabase", "ns": { "db": "a" } },
    ]);
    assert_chosen(&scratch, "a.c", &[1, 3]);
}

fn exported(scratch: &Scratch, options: &str) -> Vec<Document> {
    let run = scratch.run(&format!("export {options}")).quiet();
    let mut bytes = &run.stdout[..];
    std::iter::from_fn(|| Document::from_reader(&mut bytes).ok()).collect()
}

#[test]
fn export_takes_the_chosen_operations_out_of_a_transaction() {
    let all = [insert("a.x"), insert("a.y"), insert("b.x"), insert("c.x")];
    let transaction = command("admin", doc! { "applyOps": all.to_vec() });
    let scratch = spool_of([insert("a.y"), transaction, insert("b.x")]);

    let kept = exported(&scratch, "--ns a --ns b.x --exclude-ns a.y");
    let narrowed = doc! { "applyOps": [insert("a.x"), insert("b.x")] };
    assert_eq!(kept.len(), 2);
    assert_eq!(*kept[0].get_document("o").unwrap(), narrowed);
    assert_eq!(kept[1].get_str("ns").unwrap(), "b.x");
    scratch.run("export --ns a.*").exits(2).says("no wildcards");
}

#[test]
fn export_refuses_a_rename_across_the_filters_edge() {
    let rename = command("a", doc! { "renameCollection": "a.x", "to": "a.y" });
    let scratch = spool_of([insert("a.x"), rename]);
    for options in ["--ns a.x", "--ns a.y", "--exclude-ns a.y"] {
        let run = scratch.run(&format!("export {options}"));
        run.exits(1).says("the filter takes only one of them");
    }
    assert_eq!(exported(&scratch, "--ns a").len(), 2);
}

#[test]
fn dump_finds_a_drop_and_export_stops_before_it() {
    let scratch = spool_of([
        insert("a.x"),
        command("admin", doc! { "applyOps": [insert("a.x")] }),
        command("a", doc! { "drop": "x" }),
        insert("a.x"),
    ]);
    let found = scratch.run("dump --ddl").quiet().json();
    assert_eq!(found["seq"], 3);
    assert_eq!(found["entry"]["o"]["drop"], "x");
    assert_eq!(found["ts"], "3:1");
    assert_eq!(exported(&scratch, "--before-ts Timestamp(3,1)").len(), 2);
}
