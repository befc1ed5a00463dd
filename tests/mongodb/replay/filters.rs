//! `--ns` and `--exclude-ns`.

use oplog_spool::bson::doc;

use super::support::*;

#[test]
fn filter_applies_inside_transactions_and_preserves_excluded_collections() {
    let target = start_empty_target();
    target.run_command(
        "a",
        doc! { "insert": "secret", "documents": [{ "_id": 9 }] },
    );
    let build_inserts = |id| {
        ["a.open", "a.secret", "b.one", "b.two", "c.any"]
            .map(|ns| build_insert(ns, doc! { "_id": id }))
            .to_vec()
    };
    let spool = TestSpool::from_entries([
        build_transaction_entry(
            1,
            None,
            doc! { "applyOps": build_inserts(1), "partialTxn": true },
        ),
        build_transaction_entry(
            1,
            Some(1),
            doc! { "applyOps": build_inserts(2), "count": 10i64 },
        ),
        build_command("b", doc! { "renameCollection": "b.two", "to": "b.three" }),
        build_command("a", doc! { "dropDatabase": 1 }),
        build_command(
            "b",
            doc! { "renameCollection": "b.three", "to": "b.one", "dropTarget": true },
        ),
    ]);
    let filter = ["--ns", "a", "--ns", "b.one", "--exclude-ns", "a.secret"];
    spool
        .spawn_replay(&target, &[&filter[..], &["--to-seq", "3"]].concat())
        .assert_success();
    assert!(
        read_contents(&target, true)
            .keys()
            .eq(["a.open", "a.secret", "b.one"])
    );
    assert_eq!(
        [find_ids(&target, "a.open"), find_ids(&target, "b.one")],
        [[1, 2], [1, 2]]
    );

    let output = spool
        .spawn_replay(&target, &filter)
        .assert_failure("\"b.three\" is renamed to \"b.one\"");
    assert!(output.contains("record 5"), "{output}");
    assert!(
        read_contents(&target, true)
            .keys()
            .eq(["a.secret", "b.one"])
    );
    assert_eq!(find_ids(&target, "a.secret"), [9]);
}
