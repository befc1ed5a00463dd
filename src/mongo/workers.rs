//! Running jobs in parallel, each worker on its own thread and session.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{panic, thread};

use parking_lot::Mutex;

use super::error::CommandResult;
use super::session::Session;

/// For short commands, which spend their time in round trips and in waiting for a majority.
const MAX_COMMAND_WORKERS: usize = 100;

impl Session {
    /// Starts a session for each worker that `job_count` jobs need.
    pub fn fork_workers(&self, job_count: usize) -> CommandResult<Vec<Session>> {
        self.fork_sessions(job_count.min(self.limits.max_workers))
    }

    /// Like [`Session::fork_workers`], for jobs that each send a short command.
    pub fn fork_command_workers(&self, job_count: usize) -> CommandResult<Vec<Session>> {
        self.fork_sessions(job_count.min(MAX_COMMAND_WORKERS))
    }

    fn fork_sessions(&self, count: usize) -> CommandResult<Vec<Session>> {
        (0..count).map(|_| self.fork()).collect()
    }
}

/// Starts `jobs` in order, and returns their results in that order. No job starts after a failure.
pub(crate) fn run_parallel<W: Send, J: Sync, T: Send, E: Send>(
    workers: &mut [W],
    jobs: &[J],
    run_job: impl Fn(&mut W, &J) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let (next_index, results) = (AtomicUsize::new(0), Mutex::new(BTreeMap::new()));
    let run_worker = |worker: &mut W| loop {
        let index = next_index.fetch_add(1, Relaxed);
        let Some(job) = jobs.get(index) else {
            return Ok(());
        };
        let result = run_job(worker, job).inspect_err(|_| next_index.store(jobs.len(), Relaxed))?;
        results.lock().insert(index, result);
    };
    thread::scope(|scope| {
        let spawn = |worker| scope.spawn(|| run_worker(worker));
        let threads = Vec::from_iter(workers.iter_mut().map(spawn));
        let mut joined = threads.into_iter().map(|thread| thread.join());
        joined.try_for_each(propagate_panic)
    })?;
    Ok(results.into_inner().into_values().collect())
}

/// Runs two functions at the same time.
pub(crate) fn join<A: Send, B>(
    one: impl FnOnce() -> A + Send,
    other: impl FnOnce() -> B,
) -> (A, B) {
    thread::scope(|scope| {
        let (thread, other) = (scope.spawn(one), other());
        (propagate_panic(thread.join()), other)
    })
}

/// Unwraps the result of joining a thread.
pub(crate) fn propagate_panic<T>(joined: thread::Result<T>) -> T {
    joined.unwrap_or_else(|payload| panic::resume_unwind(payload))
}
