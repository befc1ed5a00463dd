//! Child processes that are killed on drop, and helpers that read their spools.

#[path = "../common/wait.rs"]
mod wait;

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;
use std::{env, fs};

use oplog_spool::inspect::Snapshot;
use tempfile::NamedTempFile;

#[allow(unused_imports, reason = "the benchmarks do not use `TEST_TIMEOUT`")]
pub use self::wait::{TEST_TIMEOUT, wait_until};

pub const BINARY: &str = env!("CARGO_BIN_EXE_oplog-spool");
pub const UNTIL_NOW: &[&str] = &["--until", "now"];
pub const UNTIL_NOW_FROM_OLDEST: &[&str] = &["--from", "0:0", "--until", "now"];
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Process {
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        command
            .stdin(Stdio::null())
            .stdout(output())
            .stderr(output());
        let program = command.get_program().to_owned();
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {program:?}: {error}"));
        Process { child, log }
    }

    pub fn spawn_capture(dir: impl AsRef<OsStr>, uri: &str, options: &[&str]) -> Process {
        let mut command = Command::new(BINARY);
        command.arg("capture").arg(dir).args(options);
        Process::spawn(command.env("MONGODB_URI", uri))
    }

    pub fn spawn_replay(dir: impl AsRef<OsStr>, uri: &str, options: &[&str]) -> Process {
        let mut command = Command::new(BINARY);
        command.arg("replay").arg(dir).args(options);
        Process::spawn(command.env("MONGODB_TARGET_URI", uri))
    }

    /// Runs `script` in `dir`, with the binary under test first on `PATH`.
    pub fn spawn_shell(script: &str, dir: &Path, variables: &[(&str, &str)]) -> Process {
        let inherited = env::var_os("PATH").unwrap();
        let binary_directory = Path::new(BINARY).parent().unwrap().to_owned();
        let path = env::join_paths(
            [binary_directory]
                .into_iter()
                .chain(env::split_paths(&inherited)),
        );
        let mut bash = Command::new("bash");
        bash.args(["-euo", "pipefail", "-c", script])
            .current_dir(dir);
        Process::spawn(
            bash.env("PATH", path.unwrap())
                .envs(variables.iter().copied()),
        )
    }

    pub fn read_output(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Waits for a line that contains `text`, and returns the part after `text`.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) -> String {
        let mut suffix = None;
        wait_until(|| {
            let (has_exited, output) = (self.has_exited(), self.read_output());
            let line = output
                .split_once(text)
                .and_then(|(_, suffix)| suffix.split_once('\n'));
            suffix = line.map(|(line, _)| line.to_owned());
            assert!(suffix.is_some() || !has_exited, "no {text:?} in:\n{output}");
            suffix.is_some()
        });
        suffix.unwrap()
    }

    pub fn wait_until_ready(mut self) -> Process {
        self.wait_for_output("ready:");
        self
    }

    /// Returns the full HTTP response of a process that was started with `--listen`.
    pub fn send_http_request(&mut self, request: &str) -> String {
        let address = self.wait_for_output("listening on http://");
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "{request} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    }

    pub fn get_metric(&mut self, name: &str) -> f64 {
        let reply = self.send_http_request("GET /metrics");
        let value = reply.lines().find_map(|line| line.strip_prefix(name));
        value.unwrap().trim().parse().unwrap()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn send_signal(self, name: &str) -> Process {
        let kill = format!("kill -{name} {}", self.id());
        Process::spawn(Command::new("sh").args(["-c", &kill])).assert_success();
        self
    }

    #[track_caller]
    pub fn assert_success(self) -> String {
        self.assert_exit_code(0)
    }

    /// Asserts exit code 1, and that the output contains `text`.
    #[track_caller]
    pub fn assert_failure(self, text: &str) -> String {
        self.assert_exit(1, text)
    }

    /// Asserts exit code 3, and that the output contains `text`.
    #[track_caller]
    pub fn assert_permanent_failure(self, text: &str) -> String {
        self.assert_exit(3, text)
    }

    #[track_caller]
    pub fn assert_exit(self, code: i32, text: &str) -> String {
        let output = self.assert_exit_code(code);
        assert!(output.contains(text), "no {text:?} in:\n{output}");
        output
    }

    #[track_caller]
    fn assert_exit_code(mut self, code: i32) -> String {
        wait_until(|| self.has_exited());
        let output = self.read_output();
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{output}");
        output
    }
}

/// Sends SIGKILL.
impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
        if thread::panicking() {
            let output = self.read_output();
            // Skip the server's JSON log lines, which are too many to print.
            let text_lines = output.lines().filter(|line| !line.starts_with('{'));
            text_lines.for_each(|line| eprintln!("> {line}"));
        }
    }
}

pub fn extract_shell_blocks(page: &str) -> Vec<&str> {
    let blocks = page.split("```sh\n").skip(1);
    blocks
        .map(|block| block.split_once("```").unwrap().0)
        .collect()
}

/// The unread records of a spool, which may be in use.
pub fn read_spool(dir: impl AsRef<Path>) -> Vec<Vec<u8>> {
    let mut snapshot = Snapshot::open(dir.as_ref()).unwrap();
    let (first, end) = (
        snapshot.summary().read_seq,
        snapshot.summary().write_seq + 1,
    );
    let mut records = Vec::new();
    while first + (records.len() as u64) < end {
        let batch = snapshot.read(first + records.len() as u64..end).unwrap();
        records.extend(batch.iter().map(|record| record.bytes().to_vec()));
    }
    records
}

#[track_caller]
pub fn wait_until_spooled(dir: impl AsRef<Path>, text: &str) {
    wait_until(|| count_containing(&read_spool(&dir), text) == 1);
}

pub fn count_containing(records: &[Vec<u8>], text: &str) -> usize {
    let contains_text = |record: &&Vec<u8>| memchr::memmem::find(record, text.as_bytes()).is_some();
    records.iter().filter(contains_text).count()
}
