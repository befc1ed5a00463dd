//! Sinks that are async. A shard's delivery thread hands each call to a task on the user's runtime,
//! and waits for its answer, so no task ever touches the disk.

use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};

use parking_lot::Mutex;

use super::event::StoredEvent;
use super::instance::InstanceId;
use super::sink::{Delivery, Hole, Sink};
use crate::BoxError;
use crate::concurrency::Signal;

/// A [`Sink`] whose calls are futures. Implement its methods with `async fn`, and open it with
/// [`IngestOptions::open_with_async_sink`](super::IngestOptions::open_with_async_sink).
pub trait AsyncSink: Send + Sync + 'static {
    /// As [`Sink::deliver`].
    fn deliver(&self, delivery: &Delivery<'_>)
    -> impl Future<Output = Result<(), BoxError>> + Send;

    /// As [`Sink::last_confirmed`].
    fn last_confirmed(
        &self,
        instance: InstanceId,
        shard: u32,
    ) -> impl Future<Output = Result<Option<u64>, BoxError>> + Send {
        let _ = (instance, shard);
        async { Ok(None) }
    }

    /// As [`Sink::wants_lost_events`].
    fn wants_lost_events(&self) -> bool {
        true
    }

    /// As [`Sink::passes_hole`].
    fn passes_hole(&self, hole: &Hole) -> impl Future<Output = Result<bool, BoxError>> + Send {
        let _ = hole;
        async { Ok(false) }
    }
}

type Call = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Makes one shard's calls to an [`AsyncSink`]. It ends after a shutdown. If it is dropped before
/// that, the shard's events stay in its spool.
#[must_use = "spawn it, or nothing is delivered"]
pub struct SinkTask(Call);

impl Future for SinkTask {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}

impl fmt::Debug for SinkTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SinkTask")
    }
}

/// Passes calls from the thread to the task, one at a time.
#[derive(Default)]
struct Mailbox {
    state: Mutex<MailboxState>,
    changed: Signal,
}

#[derive(Default)]
struct MailboxState {
    call: Option<Call>,
    is_closed: bool,
}

/// Either end of a mailbox. Dropping it closes that, and drops a call that has not begun.
struct End(Arc<Mailbox>);

impl Drop for End {
    fn drop(&mut self) {
        let (call, is_closed) = (None, true);
        let old = std::mem::replace(&mut *self.0.state.lock(), MailboxState { call, is_closed });
        drop(old);
        self.0.changed.notify();
    }
}

/// The blocking face of an async sink, for one shard.
pub(super) struct Bridge<S> {
    sink: Arc<S>,
    end: End,
}

impl<S: AsyncSink> Bridge<S> {
    pub fn new(sink: Arc<S>) -> (Bridge<S>, SinkTask) {
        let mailbox = Arc::new(Mailbox::default());
        let task = SinkTask(Box::pin(run_calls(End(mailbox.clone()))));
        let end = End(mailbox);
        (Bridge { sink, end }, task)
    }

    fn call<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T, BoxError>> + Send + 'static,
    ) -> Result<T, BoxError> {
        let (answer, answered) = mpsc::sync_channel(1);
        let mut state = self.end.0.state.lock();
        if state.is_closed {
            return Err("its task has been dropped".into());
        }
        state.call = Some(Box::pin(async move { drop(answer.send(call.await)) }));
        drop(state);
        self.end.0.changed.notify();
        let dropped = |_| Err("it panicked, or its task has been dropped".into());
        answered.recv().unwrap_or_else(dropped)
    }
}

async fn run_calls(end: End) {
    let next_call = || {
        let mut state = end.0.state.lock();
        let call = state.call.take();
        (call.is_some() || state.is_closed).then_some(call)
    };
    while let Some(mut call) = end.0.changed.wait_async(next_call).await {
        // A call that panics gives no answer, which the thread takes for a failure.
        let poll = |context: &mut Context<'_>| {
            let polled = panic::catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(context)));
            polled.unwrap_or(Poll::Ready(()))
        };
        poll_fn(poll).await;
    }
}

impl<S: AsyncSink> Sink for Bridge<S> {
    fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let (sink, copy) = (self.sink.clone(), CopiedEvents::of(delivery.events));
        let Delivery {
            instance, shard, ..
        } = *delivery;
        self.call(async move {
            let events = &copy.events();
            sink.deliver(&Delivery {
                instance,
                shard,
                events,
            })
            .await
        })
    }

    fn last_confirmed(&self, instance: InstanceId, shard: u32) -> Result<Option<u64>, BoxError> {
        let sink = self.sink.clone();
        self.call(async move { sink.last_confirmed(instance, shard).await })
    }

    fn wants_lost_events(&self) -> bool {
        self.sink.wants_lost_events()
    }

    fn passes_hole(&self, hole: &Hole) -> Result<bool, BoxError> {
        let (sink, hole) = (self.sink.clone(), hole.clone());
        self.call(async move { sink.passes_hole(&hole).await })
    }
}

/// Events that a task can own.
#[derive(Default)]
struct CopiedEvents {
    /// Each event's tenant ID and idempotency key.
    texts: String,
    bodies: Vec<u8>,
    events: Vec<CopiedEvent>,
}

struct CopiedEvent {
    /// Without its tenant ID, idempotency key and body.
    numbers: StoredEvent<'static>,
    tenant_id: Range<usize>,
    idempotency_key: Option<Range<usize>>,
    body: Range<usize>,
}

impl CopiedEvents {
    fn of(events: &[StoredEvent<'_>]) -> CopiedEvents {
        let mut copy = CopiedEvents::default();
        for event in events {
            let mut copy_text = |text: &str| {
                copy.texts.push_str(text);
                copy.texts.len() - text.len()..copy.texts.len()
            };
            copy.events.push(CopiedEvent {
                numbers: StoredEvent {
                    tenant_id: "",
                    body: &[],
                    idempotency_key: None,
                    ..*event
                },
                tenant_id: copy_text(event.tenant_id),
                idempotency_key: event.idempotency_key.map(copy_text),
                body: copy.bodies.len()..copy.bodies.len() + event.body.len(),
            });
            copy.bodies.extend_from_slice(event.body);
        }
        copy
    }

    fn events(&self) -> Vec<StoredEvent<'_>> {
        let restore = |event: &CopiedEvent| StoredEvent {
            tenant_id: &self.texts[event.tenant_id.clone()],
            idempotency_key: event
                .idempotency_key
                .clone()
                .map(|range| &self.texts[range]),
            body: &self.bodies[event.body.clone()],
            ..event.numbers
        };
        self.events.iter().map(restore).collect()
    }
}
