//! Counting and logging conflicts, on both of their instances.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::Client;
use futures_util::StreamExt;
use prometheus::IntCounter;

use super::activity::Conflict;

/// A tenant's conflict with one instance is logged once in this time.
const LOG_INTERVAL: Duration = Duration::from_mins(1);
const MAX_LINES_PER_INTERVAL: usize = 10_000;

pub struct Reporter {
    client: Client,
    /// Each instance subscribes to this prefix and its own ID.
    subject_prefix: String,
    instance: String,
    counter: IntCounter,
    hasher: RandomState,
    /// The start of the interval, and the hashes of the conflicts that were logged in it.
    logged: Mutex<(Instant, HashSet<u64>)>,
}

impl Reporter {
    pub fn new(client: Client, stream: &str, instance: String, counter: IntCounter) -> Reporter {
        Reporter {
            client,
            subject_prefix: format!("{stream}-conflicts"),
            instance,
            counter,
            hasher: RandomState::new(),
            logged: Mutex::new((Instant::now(), HashSet::new())),
        }
    }

    /// The other instance is notified too, since this one may exit before its next scrape.
    pub async fn report_conflicts(&self, conflicts: impl IntoIterator<Item = Conflict>) {
        for conflict in conflicts {
            if self.record_conflict(&conflict) {
                let (tenant_id, other_instance) = conflict;
                let subject = format!("{}.{other_instance}", self.subject_prefix);
                let notice = serde_json::json!([tenant_id, self.instance]).to_string();
                // A notice is optional, since the conflict is counted and logged here.
                let _ = self.client.publish(subject, notice.into()).await;
            }
        }
    }

    /// Records the conflicts that other instances find, until the client closes.
    pub async fn receive_notices(&self) -> Result<()> {
        let mut notices = self
            .client
            .subscribe(format!("{}.{}", self.subject_prefix, self.instance))
            .await?;
        while let Some(notice) = notices.next().await {
            if let Ok(conflict) = serde_json::from_slice(&notice.payload) {
                self.record_conflict(&conflict);
            }
        }
        Ok(())
    }

    /// Returns whether it has logged the conflict.
    fn record_conflict(&self, conflict: &Conflict) -> bool {
        self.counter.inc();
        let (interval_start, logged) =
            &mut *self.logged.lock().expect("nothing panics under this lock");
        if interval_start.elapsed() >= LOG_INTERVAL {
            (*interval_start, *logged) = (Instant::now(), HashSet::new());
        }
        if logged.len() == MAX_LINES_PER_INTERVAL || !logged.insert(self.hasher.hash_one(conflict))
        {
            return false;
        }
        let ((tenant, other_instance), instance) = (conflict, &self.instance);
        tracing::warn!(
            ?tenant,
            ?instance,
            ?other_instance,
            "two instances wrote for one tenant, so its events may be out of order"
        );
        if logged.len() == MAX_LINES_PER_INTERVAL {
            tracing::warn!("further conflicts are only counted, for up to a minute");
        }
        true
    }
}
