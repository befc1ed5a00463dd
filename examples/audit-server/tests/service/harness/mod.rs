//! Child processes that end with their test.

mod haproxy;
mod nats;
mod server;

use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

pub use self::haproxy::HaProxy;
pub use self::nats::{Message, Nats, Release};
pub use self::server::{Server, post, send_request};

/// Polls until `probe` gives a value. The limit only turns a hang into a failure.
#[track_caller]
pub fn wait_for<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting");
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn wait_until(mut is_done: impl FnMut() -> bool) {
    wait_for(|| is_done().then_some(()));
}

pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    fn spawn(command: &mut Command) -> Process {
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        let child = command.stdout(output()).stderr(output()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Process { child, log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Waits for a whole line that has `marker`, and returns the word after it.
    pub fn logged_after(&self, marker: &str) -> String {
        wait_for(|| {
            let log = self.log();
            let (rest, _) = log.split_once(marker)?.1.split_once('\n')?;
            rest.split(' ').next().map(String::from)
        })
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_for(|| self.child.try_wait().unwrap())
    }

    pub fn terminate(&mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        self.wait()
    }

    /// Sends SIGKILL.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}
