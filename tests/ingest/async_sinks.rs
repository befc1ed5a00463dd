//! Sinks that run on the caller's runtime.

use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use oplog_spool::BoxError;
use oplog_spool::ingest::{AsyncSink, Delivery, EventError};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::common::*;
use crate::support::*;

#[derive(Clone, Default)]
struct Slow {
    seen: Arc<Mutex<Vec<(String, ThreadId)>>>,
    has_panicked: Arc<Mutex<bool>>,
}

impl AsyncSink for Slow {
    async fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        assert!(std::mem::replace(&mut *self.has_panicked.lock(), true));
        for event in delivery.events {
            match event.body {
                b"hang" => std::future::pending().await,
                b"poison" => return Err(EventError::reject(event, "no").into()),
                _ => sleep(Duration::from_millis(1)).await,
            }
            let text = format!("{}:{}", event.tenant_id, str::from_utf8(event.body)?);
            self.seen.lock().push((text, thread::current().id()));
        }
        Ok(())
    }
}

#[tokio::test]
async fn calls_run_on_the_runtime_and_its_tasks_end_after_a_shutdown() {
    let (scratch, sink, mut tasks) = (Scratch::new(), Slow::default(), Vec::new());
    let spawn = |task| tasks.push(tokio::spawn(task));
    let ingest = one_shard()
        .open_with_async_sink(&scratch.dir, sink.clone(), spawn)
        .unwrap();
    for (tenant, body) in [("é", "one"), ("b", "poison"), ("", "")] {
        ingest.submit(tenant, body.as_bytes()).unwrap();
    }
    ingest.submit("c", b"last").unwrap().await.unwrap();
    while ingest.stats()[0].undelivered_events > 0 {
        sleep(Duration::from_millis(5)).await;
    }
    let expected = ["é:one", ":", "c:last"].map(|text| (text.into(), thread::current().id()));
    assert_eq!(*sink.seen.lock(), expected);
    ingest.shutdown(TEST_TIMEOUT);
    tasks.pop().unwrap().await.unwrap();
}

#[test]
fn a_call_that_hangs_shows_and_one_that_is_dropped_confirms_nothing() {
    let (scratch, runtime) = (Scratch::new(), tokio::runtime::Runtime::new().unwrap());
    let spawn = |task| runtime.spawn(task);
    let ingest = one_shard()
        .open_with_async_sink(&scratch.dir, Slow::default(), spawn)
        .unwrap();
    commit(&ingest, b"hang");
    wait_until(|| ingest.stats()[0].delivery_time > Duration::from_millis(100));
    let failures = ingest.stats()[0].failed_deliveries;
    drop(runtime);
    wait_until(|| ingest.stats()[0].failed_deliveries > failures + 1);
    drop(ingest);
    assert_eq!(stored(&scratch).len(), 1);
}
