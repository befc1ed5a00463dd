//! The commands that only read, on spools that hold still.

use std::fs;

use oplog_spool::bson::rawdoc;
use serde_json::json;

use crate::common::*;
use crate::support::*;

/// Requires each command that only reads to find records 1 to `count`, and to change nothing.
#[track_caller]
fn assert_readable(scratch: &Scratch, count: u64) {
    assert_eq!(scratch.look("stat --json").quiet().json()["depth"], count);
    scratch.look("verify").quiet().prints("sound");
    assert_eq!(scratch.look("dump").quiet().dumped(), list(1..count + 1));
    scratch.look("export").quiet().exports(1..=count);
}

#[test]
fn the_test_oplogs_survive_a_round_trip() {
    for name in ["oplog-shop.bson", "oplog-edge.bson"] {
        let (scratch, count) = (Scratch::new(), documents(name).len());
        Run::of(command(&scratch.dir, "import").arg(data_path(name))).exits(0);
        assert!(scratch.run("export").quiet().stdout == fs::read(data_path(name)).unwrap());
        assert_eq!(
            scratch.run("stat --json").quiet().json()["write_seq"],
            count
        );
        assert_eq!(scratch.run("dump").exits(0).text().lines().count(), count);
    }
}

#[test]
fn a_compressed_import_is_smaller_and_reads_the_same() {
    let (scratch, shop) = (Scratch::new(), data_path("oplog-shop.bson"));
    Run::of(command(&scratch.dir, "import --compress").arg(&shop)).exits(0);
    let shop = fs::read(shop).unwrap();
    assert!(total_len(&scratch.segments()) < shop.len() as u64 / 2);
    assert!(scratch.look("export").quiet().stdout == shop);
    scratch
        .look("verify")
        .quiet()
        .prints("644 unread records intact");
}

#[test]
fn stat_shows_positions_size_and_timestamps() {
    let (scratch, spool) = Scratch::spool(&small_segments(), 25);
    spool.advance_to(4).unwrap();
    spool.close().unwrap();
    let expected = json!({
        "dir": scratch.dir, "error": null, "version": 1, "oldest_seq": 4, "consumers": [],
        "write_seq": 25, "read_seq": 4, "synced_seq": 25, "depth": 22,
        "disk_bytes": total_len(&scratch.segments()), "segments": 3, "closed_cleanly": true,
        "first_ts": "4:1", "first_time": "1970-01-01T00:00:04Z",
        "last_write_ts": "25:1", "last_write_time": "1970-01-01T00:00:25Z",
    });
    assert_eq!(scratch.run("stat --json").quiet().json(), expected);
    scratch
        .run("stat")
        .quiet()
        .prints("25:1 (1970-01-01T00:00:25Z)");
}

#[test]
fn an_empty_spool_is_sound() {
    assert_readable(&Scratch::closed(0), 0);
}

#[test]
fn an_open_spool_is_read_despite_its_lock() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 25);
    spool.sync().unwrap();
    assert_readable(&scratch, 25);
}

#[test]
fn what_a_kill_leaves_is_read_without_being_recovered() {
    let (scratch, _spool) = Scratch::spool(&manual_sync(), 25);
    let killed = Scratch::copy_of(&scratch.dir);
    assert_readable(&killed, 25);
    assert_eq!(killed.run("stat --json").json()["closed_cleanly"], false);
}

#[cfg(unix)]
#[test]
fn a_read_only_copy_is_read() {
    use std::os::unix::fs::PermissionsExt;
    let scratch = Scratch::closed(25);
    let chmod =
        |path: &_, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
    files(&scratch.dir)
        .iter()
        .for_each(|file| chmod(file, 0o400));
    chmod(&scratch.dir, 0o500);
    assert_readable(&scratch, 25);
    chmod(&scratch.dir, 0o700);
}

#[test]
fn dump_has_relaxed_and_pretty_forms() {
    let scratch = Scratch::holding(&[rawdoc! { "n": 1 }.into_bytes()]);
    assert_eq!(
        scratch.run("dump").quiet().text(),
        "{\"n\":{\"$numberInt\":\"1\"}}\n"
    );
    assert_eq!(
        scratch.run("dump --relaxed --pretty").quiet().text(),
        "{\n\t\"n\": 1\n}\n"
    );
}

#[test]
fn dump_flags_by_seq_what_json_cannot_hold_and_goes_on() {
    let twice = rawdoc! { "a": 1, "a": 2 }.into_bytes();
    let malformed = vec![8, 0, 0, 0, 0x42, b'a', 0, 0];
    let run = Scratch::holding(&[twice, malformed, record(3)]).run("dump");
    let run = run.exits(1).says("warning: seq 1").says("error: seq 2");
    assert_eq!(run.text().lines().count(), 2);
}

#[test]
fn dump_escapes_control_characters() {
    let scratch = Scratch::holding(&[rawdoc! { "\x1b[2J": "\x07\x7f\u{9b}" }.into_bytes()]);
    let run = scratch.run("dump").quiet();
    assert!(!run.text().trim_end().contains(char::is_control));
}
