//! `advance` and `delete`.

use std::fs;

use crate::common::*;
use crate::support::list;

#[test]
fn advance_gives_up_records_through_the_one_named() {
    let scratch = Scratch::closed(30);
    scratch
        .run("advance --through-seq 12")
        .exits(0)
        .says("records 1 to 12; 18 unread");
    scratch.run("export").quiet().exports(13..31);
}

#[test]
fn advance_never_goes_back() {
    let scratch = Scratch::closed(30);
    scratch.run("advance --through-seq 12").exits(0);
    scratch
        .run("advance --through-seq 3")
        .exits(0)
        .says("consumed already; 18 unread");
}

#[test]
fn advance_refuses_a_record_past_the_end() {
    let scratch = Scratch::closed(30);
    scratch
        .run("advance --through-seq 31")
        .exits(1)
        .says("the last is 30");
    scratch.run("export").quiet().exports(1..31);
}

#[test]
fn an_open_spool_is_neither_advanced_nor_deleted() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 3);
    for line in ["advance --through-seq 1", "delete --force"] {
        scratch.run(line).exits(1).says("stop the program");
    }
    assert_holds(&spool, 1..4);
}

#[test]
fn delete_refuses_until_the_spool_is_drained() {
    let scratch = Scratch::closed(30);
    scratch
        .look("delete")
        .exits(1)
        .says("30 unread")
        .says("--force");
    scratch.run("advance --through-seq 30").exits(0);
    scratch.run("delete").exits(0);
    assert!(!scratch.dir.exists());
}

#[test]
fn force_deletes_unread_damaged_and_repaired_spools() {
    let (without_meta, repaired) = (Scratch::closed(30), Scratch::damaged());
    fs::remove_file(without_meta.dir.join("meta")).unwrap();
    repaired.run("repair --apply").exits(0);
    for scratch in [Scratch::closed(30), without_meta, repaired] {
        scratch.look("delete").exits(1);
        scratch.run("delete --force").exits(0);
        assert!(!scratch.dir.exists());
    }
}

#[test]
fn named_consumers_are_shown_advanced_and_removed_by_name() {
    let (scratch, spool) = Scratch::spool(&small_segments(), 30);
    drop(["a", "b"].map(|name| spool.consumer(name).unwrap()));
    spool.close().unwrap();
    scratch
        .run("advance --through-seq 5")
        .exits(1)
        .says("--consumer");
    scratch
        .run("advance --through-seq 5 --consumer c")
        .exits(1)
        .says("none of that name");
    scratch
        .run("advance --through-seq 12 --consumer a")
        .exits(0)
        .says("18 unread");
    scratch
        .run("advance --through-seq 5 --all-consumers")
        .exits(0);
    let stat = scratch.run("stat").prints(r#""a": position 13, lag 18"#);
    stat.prints(r#""b": position 6, lag 25"#)
        .prints("version         2");
    scratch.run("export").quiet().exports(6..31);

    scratch.run("delete --consumer b").exits(0);
    scratch.run("delete --consumer b").exits(1);
    let expected = serde_json::json!([{ "name": "a", "position": 13, "lag": 18 }]);
    assert_eq!(scratch.run("stat --json").json()["consumers"], expected);
    scratch.run("export").quiet().exports(13..31);
}

#[test]
fn retained_records_can_be_read_again() {
    let (scratch, spool) = Scratch::spool(&small_segments().retain_bytes(TEN_RECORDS), 30);
    spool.advance(25).unwrap();
    spool.sync().unwrap();
    scratch.run("export").quiet().exports(26..31);
    scratch.run("export --from-seq 15").quiet().exports(15..31);
    scratch
        .run("export --from-seq 5")
        .exits(1)
        .says("the oldest that can be read is 11");
    assert_eq!(scratch.run("dump --retained").dumped(), list(11..31));
    let from_ts = |seq| {
        format!(
            "export --from-ts Timestamp({},{})",
            ts(seq).time,
            ts(seq).increment
        )
    };
    scratch.run(&from_ts(12)).quiet().exports(12..31);
    scratch
        .run(&from_ts(5))
        .exits(1)
        .says("the records before 11 are consumed");
    scratch.run("stat").prints("11 (retained)");
}
