//! `dump --summary`.

use oplog_spool::bson::{Document, Timestamp, doc};
use serde_json::Value;

use crate::common::*;

fn to_ts([time, increment]: [u32; 2]) -> Timestamp {
    Timestamp { time, increment }
}

fn build_write(op: &str, ns: &str) -> Document {
    doc! { "op": op, "ns": ns, "o": { "_id": 1 } }
}

fn build_transaction_entry(session: i32, previous: [u32; 2], command: Document) -> Document {
    doc! { "op": "c", "ns": "admin.$cmd", "o": command, "lsid": { "id": session }, "prevOpTime": { "ts": to_ts(previous) } }
}

#[rustfmt::skip]
fn create_spool() -> Scratch {
    let deletes = vec![build_write("d", "shop.orders"); 3];
    let mixed = vec![build_write("u", "shop.orders"), build_write("i", "shop.\u{9b}log")];
    let entries = [
        ([100, 1], build_write("i", "shop.orders")),
        ([100, 2], doc! { "op": "n", "ns": "shop.orders", "o": {} }),
        ([100, 3], doc! { "op": "c", "ns": "admin.$cmd", "o": { "applyOps": &deletes } }),
        ([100, 4], build_write("i", "shop.orders")),
        ([100, 5], build_write("d", "shop.orders")),
        ([100, 6], build_transaction_entry(1, [0, 0], doc! { "applyOps": &mixed, "partialTxn": true })),
        ([100, 7], build_transaction_entry(2, [0, 0], doc! { "applyOps": &deletes, "prepare": true })),
        ([100, 8], build_transaction_entry(3, [0, 0], doc! { "applyOps": &deletes, "prepare": true })),
        ([101, 1], build_transaction_entry(1, [100, 6], doc! { "applyOps": &mixed[..1], "count": 3i64 })),
        ([101, 2], build_transaction_entry(2, [100, 7], doc! { "abortTransaction": 1 })),
        ([101, 3], build_transaction_entry(3, [100, 8], doc! { "commitTransaction": 1, "commitTimestamp": to_ts([100, 9]) })),
        ([102, 1], doc! { "op": "c", "ns": "shop.$cmd", "o": { "drop": "orders" } }),
    ];
    Scratch::holding(&entries.map(|(ts, mut entry)| {
        entry.insert("ts", to_ts(ts));
        entry.to_vec().unwrap()
    }))
}

fn list_groups(output: &str) -> Vec<String> {
    let format_group = |line| {
        let group: Value = serde_json::from_str(line).unwrap();
        let [ts, op, ns] = ["ts", "op", "ns"].map(|key| group[key].as_str().unwrap());
        format!("{ts} {op} {ns} {}", group["count"])
    };
    output.lines().map(format_group).collect()
}

#[test]
fn operations_are_grouped_at_their_commit() {
    let run = create_spool().run("dump --summary").quiet();
    let expected = [
        "100:1 insert shop.orders 2",
        "100:3 delete shop.orders 4",
        "101:1 update shop.orders 2",
        "101:1 insert shop.\u{9b}log 1",
        "100:9 delete shop.orders 3",
        "102:1 drop shop.orders 1",
    ];
    assert_eq!(list_groups(run.text()), expected);
    assert!(!run.text().contains('\u{9b}'));
}

#[test]
fn filters_and_bounds_apply() {
    let scratch = create_spool();
    let run = scratch
        .run("dump --summary --exclude-ns shop.orders")
        .quiet();
    assert_eq!(list_groups(run.text()), ["101:1 insert shop.\u{9b}log 1"]);
    let run = scratch.run("dump --summary --ddl").quiet();
    assert_eq!(list_groups(run.text()), ["102:1 drop shop.orders 1"]);
    let run = scratch
        .run("dump --summary --from-seq 5 --to-seq 8")
        .exits(0);
    assert_eq!(
        list_groups(run.says("are not counted: 3").text()),
        ["100:5 delete shop.orders 1"]
    );
}

#[test]
fn a_record_that_is_no_entry_is_an_error() {
    let scratch = Scratch::holding(&[doc! { "a": 1 }.to_vec().unwrap()]);
    scratch
        .run("dump --summary")
        .exits(1)
        .says("record 1 has no ts");
}
