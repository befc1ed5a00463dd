//! A worker's figures, and their Prometheus series.

use std::time::Duration;

use crate::metrics::Sample;

/// A worker's state at one moment. Totals count from when the worker was created.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct WorkerStats {
    /// Attempts that succeeded.
    pub successes: u64,
    /// Attempts that returned an error or panicked.
    pub failures: u64,
    /// Attempts of the previous run that never returned, because its process ended or its spool closed.
    pub interruptions: u64,
    /// Records that were set aside.
    pub dead_letters: u64,
    /// Handlers that are running.
    pub running_handlers: usize,
    /// Records that wait for their next attempt.
    pub retrying_records: usize,
    /// Records that are neither handled nor set aside.
    pub unfinished_records: u64,
    /// How long the oldest running handler has taken, to within half a second.
    pub handler_time: Duration,
    /// The message of the last failure, whether of the handler or of the spool.
    pub last_error: Option<String>,
}

/// What a [`Worker::shutdown`](crate::Worker::shutdown) has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerShutdown {
    /// Handlers that had not returned at the timeout. Their outcomes still count until the spool closes.
    pub running_handlers: usize,
    /// Records that are left for the next run, including those of the running handlers.
    pub unfinished_records: u64,
}

impl WorkerStats {
    #[rustfmt::skip]
    pub(super) fn get_samples(&self, spool_name: &str, worker_name: &str) -> Vec<Sample> {
        let attempts = [("success", self.successes), ("failure", self.failures), ("interrupted", self.interruptions)]
            .map(|(outcome, count)| Sample::count("spool_worker_attempts_total", "Attempts, by outcome.", count).label("outcome", outcome));
        let figures = [
            Sample::count("spool_worker_dead_letters_total", "Records that were set aside.", self.dead_letters),
            Sample::count("spool_worker_running_handlers", "Handlers that are running.", self.running_handlers as u64),
            Sample::count("spool_worker_retrying_records", "Records that wait for their next attempt.", self.retrying_records as u64),
            Sample::count("spool_worker_unfinished_records", "Records that are neither handled nor set aside.", self.unfinished_records),
            Sample::new("spool_worker_handler_seconds", "How long the oldest running handler has taken.", self.handler_time.as_secs_f64()),
        ];
        let samples = figures.into_iter().chain(attempts);
        samples.map(|sample| sample.label("name", spool_name).label("consumer", worker_name)).collect()
    }
}
