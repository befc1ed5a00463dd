//! What the library tells `tracing`.

use crate::common::*;

/// Requires that `action` logs `message` at `level`, naming the spool.
fn assert_logs(scratch: &Scratch, level: &str, message: &str, action: impl FnOnce()) {
    let log = log::during(action);
    let dir = format!("{:?}", scratch.dir);
    let parts = [level, message, dir.trim_matches('"')];
    let fits = |line: &str| parts.iter().all(|part| line.contains(part));
    assert!(log.lines().any(fits), "no line has {parts:?} in:\n{log}");
}

fn killed() -> Scratch {
    let (scratch, _spool) = Scratch::spool(&manual_sync(), 3);
    Scratch::copy_of(&scratch.dir)
}

#[test]
fn recovery_is_logged() {
    let scratch = killed();
    let open = || drop(scratch.open(&manual_sync()));
    assert_logs(&scratch, "INFO", "recovered the spool", open);
}

#[test]
fn a_torn_tail_is_a_warning() {
    let scratch = killed();
    truncate(&scratch.segments()[0], frame_offset(2) + 50);
    let open = || drop(scratch.open(&manual_sync()));
    assert_logs(&scratch, "WARN", "cut a torn tail", open);
}

#[test]
fn deletion_is_logged() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 3);
    let delete = || spool.delete().unwrap();
    assert_logs(&scratch, "INFO", "deleted the spool", delete);
}

#[test]
fn discarding_retained_records_at_an_open_is_a_warning() {
    let retaining = small_segments().retain_bytes(u64::MAX);
    let (scratch, spool) = Scratch::spool(&retaining, 60);
    spool.advance(45).unwrap();
    spool.close().unwrap();

    std::fs::remove_file(&scratch.segments()[1]).unwrap();
    let open = || drop(scratch.open(&retaining));
    let message = "discarding retained records 1 to 20, since a segment is missing";
    assert_logs(&scratch, "WARN", message, open);

    let open = || drop(scratch.open(&small_segments()));
    let message = "discarding retained records 21 to 45, since the options have no retention";
    assert_logs(&scratch, "WARN", message, open);
}
