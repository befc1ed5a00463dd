//! Helpers that run `backup` and `restore`.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;

use oplog_spool::bson::{Timestamp, doc};
use serde_json::Value;
use tempfile::TempDir;

pub use crate::migrate::random::drop_databases;
pub use crate::migrate::support::*;
use crate::oracle::ServerContents;
pub use crate::process::wait_until;
use crate::process::{BINARY, Process};
pub use crate::server::{Server, TEST_COMMANDS, format_timestamp};

pub struct TestBackup {
    pub temp_dir: TempDir,
    pub dir: PathBuf,
    /// What `restore`, `verify` and `--list` are given. It starts as `dir`.
    pub location: PathBuf,
    pub source: String,
    pub variables: Vec<(&'static str, String)>,
}

impl TestBackup {
    pub fn new(source_uri: String) -> TestBackup {
        let temp_dir = tempfile::tempdir().unwrap();
        let dir = temp_dir.path().join("backups");
        TestBackup {
            temp_dir,
            location: dir.clone(),
            dir,
            source: source_uri,
            variables: Vec::new(),
        }
    }

    pub fn spawn(&self, command: &str, location: &Path, options: &[&str]) -> Process {
        let mut process = Command::new(BINARY);
        process
            .arg(command)
            .arg(location)
            .args(options)
            .envs(self.variables.clone());
        Process::spawn(process.env("MONGODB_URI", &self.source))
    }

    pub fn start(&self, options: &[&str]) -> Process {
        self.spawn("backup", &self.dir, options)
    }

    pub fn start_until_restorable(&self, options: &[&str]) -> Process {
        let mut running = self.start(options);
        running.wait_for_output("restorable:");
        running
    }

    pub fn spawn_restore(&self, target: &Server, options: &[&str]) -> Process {
        self.spawn(
            "restore",
            &self.location,
            &[&["--target", &target.uri()], options].concat(),
        )
    }

    pub fn spawn_verify(&self) -> Process {
        self.spawn("verify", &self.location, &[])
    }

    pub fn read_listing(&self) -> Value {
        let output = self
            .spawn("backup", &self.location, &["--list", "--json"])
            .assert_success();
        serde_json::from_str(&output).unwrap()
    }

    pub fn list_snapshots(&self) -> Vec<String> {
        let listing = self.read_listing();
        let snapshots = listing["snapshots"].as_array().unwrap().iter();
        snapshots
            .map(|it| it["name"].as_str().unwrap().into())
            .collect()
    }

    pub fn list_ranges(&self) -> Vec<RangeInclusive<Timestamp>> {
        let parse = |text: &Value| {
            *oplog_spool::parse_ts(text.as_str().unwrap())
                .unwrap()
                .start()
        };
        let listing = self.read_listing();
        let ranges = listing["restorable"].as_array().unwrap().iter();
        ranges
            .map(|it| parse(&it["from_ts"])..=parse(&it["to_ts"]))
            .collect()
    }

    /// Waits until the source's present time, or a later one, is restorable.
    pub fn wait_until_current(&self, source: &Server) {
        let ts = append_note(source);
        wait_until(|| {
            self.list_ranges()
                .last()
                .is_some_and(|range| *range.end() >= ts)
        });
    }

    /// Empties `target`, and checks a restore of `state` into it.
    #[track_caller]
    pub fn assert_restores(&self, target: &Server, state: &RecordedState) {
        drop_databases([target]);
        self.spawn_restore(target, &["--to-ts", &state.format_ts()])
            .assert_exit(0, "restored:");
        state.assert_matches(target);
    }
}

/// Makes every shard log a no-op, and returns a time that is later than all earlier writes.
pub fn append_note(source: &Server) -> Timestamp {
    let reply = source.run_admin_command(doc! { "appendOplogNote": 1, "data": { "note": 1 } });
    reply.get_timestamp("operationTime").unwrap()
}

/// What a source held at one time, as the test read it.
pub struct RecordedState {
    pub ts: Timestamp,
    pub contents: ServerContents,
}

impl RecordedState {
    /// Nothing may write to `source` meanwhile.
    pub fn read(source: &Server) -> RecordedState {
        RecordedState {
            contents: read_contents(source, false),
            ts: append_note(source),
        }
    }

    pub fn format_ts(&self) -> String {
        format_timestamp(self.ts)
    }

    #[track_caller]
    pub fn assert_matches(&self, target: &Server) {
        assert_contents_equal(&self.contents, &read_contents(target, false));
        let state_collections = read_cursor(target, "oplog_spool", doc! { "listCollections": 1 });
        assert_eq!(state_collections, []);
    }
}

pub fn copy_directory(from: &Path, to: &Path) {
    Process::spawn(Command::new("cp").arg("-R").args([from, to])).assert_success();
}
