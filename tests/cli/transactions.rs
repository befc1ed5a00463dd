//! Exporting a range that cuts a transaction of several entries.

use crate::common::*;

fn split_transaction() -> (Scratch, Vec<Vec<u8>>) {
    let entries = documents("txn-whole.bson");
    (Scratch::holding(&entries), entries)
}

#[test]
fn a_whole_transaction_gets_no_warning() {
    let (scratch, entries) = split_transaction();
    assert!(scratch.run("export").quiet().stdout == entries.concat());
}

#[test]
fn a_late_start_fails_and_is_told_where_to_start() {
    let (scratch, entries) = split_transaction();
    for seq in 2..=entries.len() {
        let run = scratch.run(&format!("export --from-seq {seq}")).exits(1);
        let run = run.says("lacks its start").says("--from-seq 1,");
        assert!(run.stdout.is_empty());
    }
}

#[test]
fn a_late_start_that_is_allowed_gets_one_warning() {
    let (scratch, entries) = split_transaction();
    for seq in 2..=entries.len() {
        let line = format!("export --from-seq {seq} --allow-partial-transactions");
        let run = scratch.run(&line).exits(0).says("lacks its start");
        assert_eq!(run.stderr.lines().count(), 1);
        assert!(run.stdout == entries[seq - 1..].concat());
    }
}

#[test]
fn nothing_of_a_transaction_without_its_start_is_written() {
    let entries = [&records(1..3), &documents("txn-whole.bson")[1..]].concat();
    let run = Scratch::holding(&entries).run("export").exits(1);
    run.says("record 3").says("not found").exports(1..3);
}

#[test]
fn the_end_of_a_transaction_without_its_middle_is_not_written() {
    let mut entries = documents("txn-whole.bson");
    entries.remove(1);
    let run = Scratch::holding(&entries).run("export").exits(1);
    assert!(run.says("record 2").stdout == entries[0]);
}

#[test]
fn a_commit_without_its_prepared_entry_fails() {
    let entries = documents("oplog-edge.bson");
    let is_commit = |entry: &Vec<u8>| entry.windows(17).any(|key| key == b"commitTransaction");
    let commit = entries.iter().position(is_commit).unwrap() + 1;
    let scratch = Scratch::holding(&entries);
    let from = |seq| scratch.run(&format!("export --from-seq {seq}"));
    let advice = format!("--from-seq {},", commit - 1);
    from(commit).exits(1).says(&advice);
    from(commit - 1).quiet();
}

#[test]
fn each_early_end_gets_one_warning() {
    let (scratch, entries) = split_transaction();
    for seq in 1..entries.len() {
        let run = scratch.run(&format!("export --to-seq {seq}"));
        assert_eq!(run.exits(0).says("lacks its end").stderr.lines().count(), 1);
    }
}
