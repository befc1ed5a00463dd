//! The oplog for a blocking caller: reading ahead, reconnecting and measuring lag.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, panic};

use bson::Timestamp;

use super::batch::OplogBatch;
use super::cursor::{MAX_IDLE_TIME, ResumingCursor};
use super::start::Start;
use crate::mongo::client::Client;
use crate::mongo::retry::RetryPolicy;
use crate::mongo::runtime::{Task, with_timeout};
use crate::{Error, Result};

/// A replica set's majority-committed oplog entries, in order, with none missing or repeated.
///
/// It reconnects by itself, also when a reply is 15 seconds overdue, and checks each time that the
/// last entry it returned is still in the oplog. It reads one reply ahead, of at most about 16 MiB.
/// See [`Oplog::tail`](crate::persister::Oplog::tail).
pub struct OplogSource {
    /// Dropped before the client, which waits for the cursor to close.
    fetch: Task<Fetched>,
    client: Arc<Client>,
    retry_policy: RetryPolicy,
    member: String,
    is_connected: bool,
    has_joined: bool,
    outage: Option<Error>,
    retries: u64,
    stall: Option<&'static str>,
    /// The last entry returned, or the one that the source starts after.
    last_ts: Option<Timestamp>,
    clock: Option<ClusterClock>,
}

struct Fetched {
    cursor: ResumingCursor,
    result: Result<OplogBatch>,
    received_at: Instant,
}

impl OplogSource {
    pub(super) fn new(
        client: Arc<Client>,
        start: Start,
        reply_bytes: Option<usize>,
    ) -> OplogSource {
        let cursor = ResumingCursor::new(client.topology.clone(), start, reply_bytes);
        OplogSource {
            last_ts: get_last_ts(&cursor),
            fetch: spawn_fetch(&client, cursor, Duration::ZERO),
            retry_policy: RetryPolicy::new(Duration::MAX, &Default::default()),
            member: client.first_member.clone(),
            client,
            is_connected: false,
            has_joined: false,
            outage: None,
            retries: 0,
            stall: None,
            clock: None,
        }
    }

    /// Returns the next entries, waiting up to `timeout` for the server. The batch is empty when
    /// there is nothing new, and during an [outage](OplogSource::outage).
    ///
    /// # Errors
    ///
    /// [`Error::Rollover`], [`Error::Rollback`] or [`Error::OtherReplicaSet`] if the oplog does
    /// not continue from the last entry, and [`Error::Mongo`] for a permanent failure, such as a
    /// missing privilege. Nothing is skipped if the call is repeated.
    pub fn next_batch(&mut self, timeout: Duration) -> Result<OplogBatch> {
        let fetch = with_timeout(timeout, &mut *self.fetch);
        let Ok(joined) = self.client.runtime.block_on(fetch) else {
            return Ok(OplogBatch::default());
        };
        let fetched = joined.unwrap_or_else(|error| panic::resume_unwind(error.into_panic()));
        self.update_status(&fetched);
        let mut delay = None;
        match fetched.result {
            Ok(_) => self.retry_policy.reset(),
            Err(_) => delay = self.retry_policy.next_delay(),
        }
        self.fetch = spawn_fetch(&self.client, fetched.cursor, delay.unwrap_or_default());
        self.outage = None;
        match fetched.result {
            Err(error) if error.is_retryable() => {
                tracing::warn!(member = self.member, %error, "lost the oplog cursor, and will reconnect");
                self.outage = Some(error);
                self.retries += 1;
                Ok(OplogBatch::default())
            }
            result => result,
        }
    }

    fn update_status(&mut self, fetched: &Fetched) {
        let cursor = &fetched.cursor;
        self.is_connected = fetched.result.is_ok();
        self.has_joined |= cursor.has_joined();
        self.stall = cursor.stall_cause();
        self.last_ts = get_last_ts(cursor);
        if let Some(name) = &cursor.member_name {
            name.clone_into(&mut self.member);
        }
        if let Ok(batch) = &fetched.result
            && let Some(time) = batch.get_cluster_time().map(|it| it.ts)
        {
            let first_seen_at = match &self.clock {
                Some(clock) if clock.time == time => clock.first_seen_at,
                _ => fetched.received_at,
            };
            self.clock = Some(ClusterClock {
                time,
                first_seen_at,
                last_seen_at: fetched.received_at,
            });
        }
    }

    /// Whether the start has been found in the oplog. A member that is behind makes this wait.
    pub fn has_joined(&self) -> bool {
        self.has_joined
    }

    /// The address of the member that answered last, as its replica set knows it.
    pub fn member(&self) -> &str {
        &self.member
    }

    /// Whether the last request for entries was answered.
    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Why the source is reconnecting, if it is.
    pub fn outage(&self) -> Option<&Error> {
        self.outage.as_ref()
    }

    /// How many requests have failed and been retried.
    pub fn retries(&self) -> u64 {
        self.retries
    }

    /// Why a member that replies returns no entries, such as a lost majority, and what to do. It is
    /// `None` while the replica set is merely idle.
    pub fn stall(&self) -> Option<&str> {
        self.stall
    }

    /// The time since 1970 by the server's clock, once it has answered.
    pub fn clock(&self) -> Option<Duration> {
        self.clock.as_ref().map(ClusterClock::estimate_time)
    }

    /// How far the last entry returned is behind the server's newest, by the server's clock and in
    /// whole seconds. It keeps rising while the server is silent. It is `None` only
    /// until a [`Start::At`] has returned its first entry.
    pub fn lag(&self) -> Option<Duration> {
        let local = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now = self.clock().unwrap_or_else(local);
        let seconds = now.as_secs().saturating_sub(self.last_ts?.time.into());
        Some(Duration::from_secs(seconds))
    }
}

impl fmt::Debug for OplogSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OplogSource")
            .field("member", &self.member)
            .field("outage", &self.outage)
            .field("lag", &self.lag())
            .finish_non_exhaustive()
    }
}

/// The newest timestamp that the server has reported.
struct ClusterClock {
    time: Timestamp,
    first_seen_at: Instant,
    last_seen_at: Instant,
}

impl ClusterClock {
    /// The Unix time that the replica set's newest entry may have by now.
    fn estimate_time(&self) -> Duration {
        // A member that is partitioned from its primary keeps replying with the same time.
        let mut elapsed = self.first_seen_at.elapsed();
        if elapsed <= MAX_IDLE_TIME {
            elapsed = self.last_seen_at.elapsed();
        }
        Duration::from_secs(self.time.time.into()) + elapsed
    }
}

fn get_last_ts(cursor: &ResumingCursor) -> Option<Timestamp> {
    match &cursor.next {
        Start::At(_) => None,
        after => Some(after.to_op_time().ok()?.ts),
    }
}

fn spawn_fetch(client: &Client, mut cursor: ResumingCursor, delay: Duration) -> Task<Fetched> {
    client.runtime.spawn(async move {
        // Even a zero sleep lasts until the timer's next tick.
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        Fetched {
            result: cursor.fetch_batch().await,
            cursor,
            received_at: Instant::now(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unchanged_time_counts_as_lag_only_once_an_idle_primary_would_have_written() {
        let estimate = |unchanged_seconds| {
            let clock = ClusterClock {
                time: Timestamp {
                    time: 1000,
                    increment: 1,
                },
                last_seen_at: Instant::now(),
                first_seen_at: Instant::now() - Duration::from_secs(unchanged_seconds),
            };
            clock.estimate_time().as_secs()
        };
        assert!(estimate(20) < 1020);
        assert!(estimate(40) >= 1040);
    }
}
