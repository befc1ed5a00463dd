//! `oplog-spool import`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{data, data_path, records_in, sample};

/// A working directory, with the sample on standard input.
struct Shell(TempDir);

impl Shell {
    fn new() -> Shell {
        Shell(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn queue(&self) -> PathBuf {
        self.0.path().join("queue")
    }

    #[track_caller]
    fn import(&self, args: &str, code: i32, message: &str) -> String {
        let output = Command::new(env!("CARGO_BIN_EXE_oplog-spool"))
            .current_dir(&self.0)
            .args(["import", "queue"])
            .args(args.split(' '))
            .stdin(File::open(data_path("forms/sample.bson")).unwrap())
            .output()
            .unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{stderr}");
        assert!(stderr.contains(message), "{stderr}");
        assert!(output.stdout.is_empty());
        stderr
    }
}

fn torn_sample() -> Vec<u8> {
    [sample()[..30].concat(), sample()[30][..20].to_vec()].concat()
}

#[test]
fn a_dash_is_standard_input() {
    let shell = Shell::new();
    shell.import("-", 0, "imported 40 records");
    assert_eq!(records_in(&shell.queue()), sample());
}

#[test]
fn a_mongodump_folder_gives_its_oplog() {
    for name in ["dump/oplog.bson", "dump/local/oplog.rs.bson.gz"] {
        let shell = Shell::new();
        shell.write(name, &data("forms/sample.bson.gz"));
        shell.import("dump", 0, "imported 40 records");
        assert_eq!(records_in(&shell.queue()), sample());
    }
}

#[test]
fn a_folder_without_an_oplog_is_refused() {
    let shell = Shell::new();
    shell.write("dump/shop/orders.bson", &data("forms/sample.bson"));
    shell.import("dump", 1, "run mongodump with --oplog");
    assert!(!shell.queue().exists());
}

#[test]
fn an_archive_without_an_oplog_is_told_how_to_get_one() {
    let shell = Shell::new();
    shell.write("plain", b"\x6d\xe2\x99\x81\x05\0\0\0\0\xff\xff\xff\xff");
    shell.import("plain", 1, "a mongodump archive without an oplog");
    shell.import("plain", 1, "mongodump with --oplog");
    assert!(!shell.queue().exists());
}

#[test]
fn an_archive_that_is_cut_short_is_refused() {
    let shell = Shell::new();
    shell.write("packed", &data("forms/archive-head.gz"));
    shell.import("packed", 1, "cannot be read");
    assert!(!shell.queue().exists());
}

#[test]
fn damaged_compressed_input_is_not_advised_to_be_appended() {
    let (shell, packed) = (Shell::new(), data("forms/sample.bson.gz"));
    shell.write("torn", &packed[..packed.len() - 1]);
    shell.import("torn", 1, "Nothing was imported");
    shell.import("torn --append", 1, "Nothing was imported");
    assert!(!shell.queue().exists());
}

#[test]
fn records_that_come_newest_first_are_kept_with_a_warning() {
    let (shell, mut records) = (Shell::new(), sample());
    records.reverse();
    shell.write("reversed", &records.concat());
    let said = shell.import("reversed", 0, "ts does not rise at record 2 ");
    assert!(
        said.contains("38 more") && !said.contains("--skip"),
        "{said}"
    );
    assert_eq!(records_in(&shell.queue()), records);
}

#[test]
fn an_overlap_is_kept_and_told_the_skip_that_leaves_it_out() {
    for overlap in [1, 3] {
        let start = || {
            let shell = Shell::new();
            shell.write("first", &sample()[..20].concat());
            shell.write("second", &sample()[20 - overlap..].concat());
            shell.import("first", 0, "imported 20 records");
            shell
        };
        let shell = start();
        shell.import("second --append", 0, &format!("--skip {overlap} "));
        assert_eq!(records_in(&shell.queue()).len(), 40 + overlap);

        let shell = start();
        let said = shell.import(&format!("second --append --skip {overlap}"), 0, "");
        assert_eq!(said, "imported 20 records\n");
        assert_eq!(records_in(&shell.queue()), sample());
    }
}

#[test]
fn no_skip_is_advised_that_would_leave_out_a_new_record() {
    let (shell, sample) = (Shell::new(), sample());
    shell.write("first", &sample[0]);
    shell.write("second", &[&sample[1][..], &sample[0]].concat());
    shell.import("first", 0, "imported");
    let said = shell.import("second --append", 0, "does not rise at record 2 ");
    assert!(!said.contains("--skip"), "{said}");
}

#[test]
fn a_failed_import_removes_the_spool_that_it_created() {
    let shell = Shell::new();
    shell.write("torn", &torn_sample());
    shell.import("torn", 1, "record 31, at offset");
    assert!(!shell.queue().exists());
}

#[test]
fn a_failed_append_says_how_to_go_on() {
    let shell = Shell::new();
    shell.write("torn", &torn_sample());
    shell.import("torn --append", 1, "--append --skip 30");
    shell.import("- --append --skip 30", 0, "imported 10 records");
    assert_eq!(records_in(&shell.queue()), sample());
}

#[test]
fn a_spool_with_records_needs_append() {
    let shell = Shell::new();
    shell.import("-", 0, "imported");
    shell.import("-", 1, "Pass --append");
    assert_eq!(records_in(&shell.queue()), sample());
}
