//! The steps from a signal to the exit.

use std::time::Duration;

use anyhow::{Result, ensure};
use async_nats::Client;
use async_nats::connection::State;
use hyper_util::server::graceful::GracefulShutdown;
use oplog_spool::ingest::Ingest;
use tokio::sync::oneshot;
use tokio::task::{self, JoinHandle};
use tokio::time::{self, Instant};

use crate::conflicts::Monitor;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a shutdown waits for a connection to NATS.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct MonitorHandle {
    stop: oneshot::Sender<()>,
    task: JoinHandle<bool>,
}

impl MonitorHandle {
    pub fn spawn(monitor: Monitor) -> MonitorHandle {
        let (stop, stopped) = oneshot::channel();
        let task = tokio::spawn(monitor.run(stopped));
        MonitorHandle { stop, task }
    }

    async fn finish(self, timeout: Duration) {
        drop(self.stop);
        if !matches!(time::timeout(timeout, self.task).await, Ok(Ok(true))) {
            tracing::warn!(
                "the last deliveries are not checked for conflicts; the next run on this directory checks them"
            );
        }
    }
}

/// Finishes the open requests, forwards the backlog and closes the shards, all within `budget`.
pub async fn shut_down(
    connections: GracefulShutdown,
    ingest: Ingest,
    client: Option<Client>,
    monitor: Option<MonitorHandle>,
    budget: Duration,
) -> Result<()> {
    let (start, reply_timeout) = (Instant::now(), budget / 20);
    let mut replies = tokio::spawn(connections.shutdown());
    let mut has_replied = false;
    if let Some(client) = &client {
        // An open request can still add an event to the backlog.
        has_replied = time::timeout(reply_timeout, &mut replies).await.is_ok();
        wait_for_delivery(&ingest, client, start + budget * 3 / 4).await?;
    }
    if let Some(monitor) = monitor {
        monitor.finish(budget / 10).await;
    }
    // If a disk hangs, only this ends the requests that are waiting for it.
    let close_timeout = (budget - reply_timeout).saturating_sub(start.elapsed());
    let (report, stats) =
        task::spawn_blocking(move || (ingest.shutdown(close_timeout), ingest.stats())).await?;
    if !has_replied && time::timeout(reply_timeout, replies).await.is_err() {
        tracing::warn!("dropping the connections that are still open");
    }
    let undelivered_events: u64 = stats.iter().map(|shard| shard.undelivered_events).sum();
    if client.is_some() && undelivered_events > 0 {
        tracing::warn!(
            undelivered_events,
            "NATS has not confirmed every event; the next run on this directory forwards the rest"
        );
    }
    ensure!(
        report.shutdown_pending == 0 && report.unclosed_shards == 0,
        "the shutdown left {} events unconfirmed and {} shards unclosed",
        report.shutdown_pending,
        report.unclosed_shards
    );
    Ok(())
}

/// Returns when the backlog is empty, at `deadline`, or after [`RECONNECT_TIMEOUT`] without NATS.
async fn wait_for_delivery(ingest: &Ingest, client: &Client, deadline: Instant) -> Result<()> {
    let mut last_connected_at = Instant::now();
    while Instant::now() < deadline && last_connected_at.elapsed() < RECONNECT_TIMEOUT {
        let ingest = ingest.clone();
        if task::spawn_blocking(move || ingest.wait_delivered(Duration::ZERO)).await? {
            break;
        }
        time::sleep(POLL_INTERVAL).await;
        if client.connection_state() == State::Connected {
            last_connected_at = Instant::now();
        }
    }
    Ok(())
}
