//! The task that publishes and checks an instance's summaries.

use std::mem;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::connection::State;
use async_nats::{Client, jetstream};
use oplog_spool::ingest::Ingest;
use prometheus::IntCounter;
use tokio::sync::oneshot;
use tokio::task;
use tokio::time::{self, Instant};

use super::activity::{Activity, Comparison};
use super::backlog::read_held_events;
use super::reporter::Reporter;
use super::span::{Span, SpanTable};
use super::tracker::{Tracker, Watermarks};
use crate::message;
use crate::metrics::Counters;
use crate::stream::{find_first_message, get_last_message};
use crate::subjects::Subjects;

const SUMMARY_INTERVAL: Duration = Duration::from_secs(1);
/// A request that is lost in a failover must not delay a report past ten seconds.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause after a scan of the backlog is at least this, and at least as long as the scan took.
const MIN_SCAN_PAUSE: Duration = Duration::from_secs(4);

/// A summary that has not been checked to the end.
struct Summary {
    table: SpanTable,
    watermarks: Watermarks,
    /// `None` until it is published.
    comparison: Option<Comparison>,
}

impl Summary {
    fn new(table: SpanTable, watermarks: Watermarks) -> Summary {
        Summary {
            table,
            watermarks,
            comparison: None,
        }
    }
}

pub struct Monitor {
    client: Client,
    jetstream: jetstream::Context,
    ingest: Ingest,
    directory: PathBuf,
    subjects: Subjects,
    tracker: Arc<Tracker>,
    activity: Activity,
    reporter: Arc<Reporter>,
    failure_counter: IntCounter,
    has_logged_failure: bool,
    unchecked: Option<Summary>,
    /// Each shard's last event at the previous interval. Any of those that is still held is a backlog.
    previous_last_seqs: Vec<u64>,
    next_scan_at: Instant,
}

impl Monitor {
    pub fn new(
        client: Client,
        ingest: Ingest,
        directory: PathBuf,
        subjects: Subjects,
        tracker: Arc<Tracker>,
        counters: &Counters,
    ) -> Monitor {
        let (mut jetstream, instance) = (
            jetstream::new(client.clone()),
            ingest.instance().to_string(),
        );
        jetstream.set_timeout(REQUEST_TIMEOUT);
        Monitor {
            activity: Activity::new(jetstream.clone(), &subjects.stream, instance.clone()),
            reporter: Arc::new(Reporter::new(
                client.clone(),
                &subjects.stream,
                instance,
                counters.tenant_conflicts.clone(),
            )),
            failure_counter: counters.conflict_check_failures.clone(),
            has_logged_failure: false,
            unchecked: None,
            previous_last_seqs: vec![0; ingest.stats().len()],
            next_scan_at: Instant::now(),
            client,
            jetstream,
            ingest,
            directory,
            subjects,
            tracker,
        }
    }

    /// Runs until `stop` resolves, and then until everything that was delivered is checked. It returns
    /// whether that succeeded, which it cannot without NATS.
    pub async fn run(mut self, mut stop: oneshot::Receiver<()>) -> bool {
        let reporter = self.reporter.clone();
        tokio::spawn(async move { reporter.receive_notices().await });
        while time::timeout(self.get_pause(), &mut stop).await.is_err() {
            if self.is_connected() {
                let result = self
                    .check_deliveries()
                    .await
                    .and(self.check_backlog().await);
                self.record_result(result);
            }
        }
        while self.unchecked.is_some() || self.tracker.has_unchecked_messages() {
            if !self.is_connected() {
                return false;
            }
            let result = self.check_deliveries().await;
            self.record_result(result);
            if self.has_logged_failure {
                time::sleep(SUMMARY_INTERVAL / 4).await;
            }
        }
        if self.is_connected() {
            // An error loses only the notices, and this instance's own log has their conflicts.
            let _ = self.client.flush().await;
        }
        true
    }

    fn get_pause(&self) -> Duration {
        let is_catching_up =
            self.tracker.find_gap().is_some() && self.is_connected() && !self.has_logged_failure;
        if is_catching_up {
            Duration::ZERO
        } else {
            SUMMARY_INTERVAL
        }
    }

    fn is_connected(&self) -> bool {
        self.client.connection_state() == State::Connected
    }

    fn record_result(&mut self, result: Result<()>) {
        match result {
            Ok(()) => self.has_logged_failure = false,
            // The outage is reported already, and the check is repeated after it.
            Err(_) if !self.is_connected() => {}
            Err(error) => {
                self.failure_counter.inc();
                if !mem::replace(&mut self.has_logged_failure, true) {
                    tracing::warn!(
                        error = format!("{error:#}"),
                        "cannot check for conflicts; it will be retried"
                    );
                }
            }
        }
    }

    async fn check_deliveries(&mut self) -> Result<()> {
        self.check_unchecked().await?;
        // Older messages get a summary of their own. With new ones, their spans could enclose a clean handover.
        let mut table = SpanTable::default();
        let read = self.read_back_gaps(&mut table).await;
        self.unchecked = Some(Summary::new(table, Watermarks::new()));
        self.check_unchecked().await?;

        let (table, watermarks) = self.tracker.take_summary();
        self.unchecked = Some(Summary::new(table, watermarks));
        self.check_unchecked().await.and(read)
    }

    async fn check_unchecked(&mut self) -> Result<()> {
        let Some(mut summary) = self.unchecked.take() else {
            return Ok(());
        };
        if let Err(error) = self.check_summary(&mut summary).await {
            self.unchecked = Some(summary);
            return Err(error);
        }
        let tracker = self.tracker.clone();
        Ok(task::spawn_blocking(move || tracker.save_watermarks(summary.watermarks)).await?)
    }

    async fn check_summary(
        &mut self,
        Summary {
            table, comparison, ..
        }: &mut Summary,
    ) -> Result<()> {
        if table.spans.is_empty() {
            return Ok(());
        }
        let comparison = match comparison {
            Some(comparison) => comparison,
            None => comparison.insert(self.activity.publish_summary(table).await?),
        };
        self.finish_comparison(table, comparison).await
    }

    /// Reads for at most one interval, so that a long gap delays no summary.
    async fn read_back_gaps(&self, table: &mut SpanTable) -> Result<()> {
        if self.tracker.find_gap().is_none() {
            return Ok(());
        }
        let stream = self.jetstream.get_stream(&self.subjects.stream).await?;
        let deadline = Instant::now() + SUMMARY_INTERVAL;
        while Instant::now() < deadline
            && !table.is_full()
            && let Some((subject, gap)) = self.tracker.find_gap()
        {
            let (filter, other_filter) = self.subjects.get_filters(&subject);
            let message = match find_first_message(&stream, &filter, &gap).await? {
                None => find_first_message(&stream, &other_filter, &gap).await?,
                message => message,
            };
            let Some(message) = message else {
                self.tracker.shrink_gap(&subject, gap.end);
                continue;
            };
            if let Some((tenant_id, time)) = message::parse_tenant_and_time(&message.headers) {
                table.insert(&tenant_id, Span::of_delivered_event(time, message.sequence));
            }
            self.tracker.shrink_gap(&subject, message.sequence + 1);
        }
        Ok(())
    }

    /// The held events of each shard that has not delivered what it had one interval ago.
    fn find_backlogs(&mut self) -> Vec<(u32, Range<u64>)> {
        let mut backlogs = Vec::new();
        for (stats, previous_last_seq) in
            self.ingest.stats().iter().zip(&mut self.previous_last_seqs)
        {
            let last_seq = stats.last_confirmed_seq + stats.undelivered_events;
            if stats.last_confirmed_seq < *previous_last_seq {
                backlogs.push((stats.shard, stats.last_confirmed_seq + 1..last_seq + 1));
            }
            *previous_last_seq = last_seq;
        }
        backlogs
    }

    /// Reports a tenant whose older events are held here while another instance delivers newer ones,
    /// however long this instance takes to deliver them.
    async fn check_backlog(&mut self) -> Result<()> {
        let (backlogs, start_time) = (self.find_backlogs(), Instant::now());
        if backlogs.is_empty() || start_time < self.next_scan_at {
            return Ok(());
        }
        // Read before the scan, which skips whatever has been delivered by then.
        let stream = self.jetstream.get_stream(&self.subjects.stream).await?;
        let next_sequence = stream.cached_info().state.last_sequence + 1;
        let mut table = SpanTable::default();
        for (shard, mut seqs) in backlogs {
            // The stream may have events whose acknowledgements are lost or on their way.
            let (filter, _) = self.subjects.get_filters(
                &self
                    .subjects
                    .get_shard_subject(self.ingest.instance(), shard),
            );
            let last = get_last_message(&stream, &filter).await?;
            let stored_seq = last.and_then(|last| message::parse_seq(&last.headers));
            seqs.start = seqs.start.max(stored_seq.unwrap_or(0) + 1);
            while !seqs.is_empty() {
                let (directory, held_seqs) = (self.directory.clone(), seqs.clone());
                let read = move || {
                    read_held_events(&directory, shard, held_seqs, next_sequence, &mut table)
                        .map(|seq| (seq, table))
                };
                (seqs.start, table) = task::spawn_blocking(read).await??;
                if table.is_full() {
                    self.compare_held_events(&mem::take(&mut table)).await?;
                }
            }
        }
        self.compare_held_events(&table).await?;
        self.next_scan_at = Instant::now() + MIN_SCAN_PAUSE.max(start_time.elapsed());
        Ok(())
    }

    async fn compare_held_events(&mut self, table: &SpanTable) -> Result<()> {
        if table.spans.is_empty() {
            return Ok(());
        }
        let mut comparison = self.activity.start_comparison().await?;
        self.finish_comparison(table, &mut comparison).await
    }

    async fn finish_comparison(
        &mut self,
        table: &SpanTable,
        comparison: &mut Comparison,
    ) -> Result<()> {
        while !comparison.is_done() {
            let result = self.activity.continue_comparison(table, comparison).await;
            self.reporter
                .report_conflicts(mem::take(&mut comparison.conflicts))
                .await;
            result?;
        }
        if comparison.is_incomplete {
            self.failure_counter.inc();
            tracing::warn!(
                "some events are older than the activity stream's first summary, so their conflicts may be missed"
            );
        }
        Ok(())
    }
}
