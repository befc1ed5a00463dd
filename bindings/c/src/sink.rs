//! A sink that is a table of C functions.

use std::ffi::c_char;

use oplog_spool::BoxError;
use oplog_spool::ingest::{Delivery, EventError, Hole, InstanceId, Sink, StoredEvent};

use crate::batch::OplogBytes;
use crate::pointers::items;

/// An event as a sink gets it. Its bytes are valid only during that call.
#[repr(C)]
pub struct OplogEvent {
    /// Its number in its shard.
    pub seq: u64,
    /// When it was submitted, in milliseconds since 1970.
    pub time_ms: i64,
    /// Its tenant's ID, in UTF-8.
    pub tenant: OplogBytes,
    /// Its contents.
    pub body: OplogBytes,
}

impl OplogEvent {
    pub(crate) fn of(event: &StoredEvent<'_>) -> OplogEvent {
        OplogEvent {
            seq: event.seq,
            time_ms: event.time.timestamp_millis(),
            tenant: OplogBytes::of(event.tenant_id.as_bytes()),
            body: OplogBytes::of(event.body),
        }
    }
}

/// Where a sink or a worker's handler says how its call went. If it says nothing, the call has succeeded.
#[derive(Default)]
pub struct OplogReply {
    pub(crate) failure: Option<Failure>,
}

pub(crate) struct Failure {
    seq: u64,
    pub is_final: bool,
    pub message: String,
}

/// Where synced events go. Each shard makes one call at a time, from a thread of its own, and a call
/// may block. An event's idempotence key is `<instance>-<shard>-<seq>`. Only `deliver` is needed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct OplogSink {
    /// Passed to each function. It can hold a pointer.
    pub context: usize,
    /// Takes the next `count` events of one shard, in order.
    pub deliver: Option<
        unsafe extern "C" fn(
            context: usize,
            instance: OplogBytes,
            shard: u32,
            events: *const OplogEvent,
            count: usize,
            reply: *mut OplogReply,
        ),
    >,
    /// Stores the last event of that shard that the sink has in `seq`, and returns whether it knows.
    pub last_confirmed: Option<
        unsafe extern "C" fn(
            context: usize,
            instance: OplogBytes,
            shard: u32,
            seq: *mut u64,
            reply: *mut OplogReply,
        ) -> bool,
    >,
    /// Returns whether to go on after `count` events from `first_seq` that are lost.
    pub passes_hole: Option<
        unsafe extern "C" fn(
            context: usize,
            instance: OplogBytes,
            shard: u32,
            first_seq: u64,
            count: u64,
        ) -> bool,
    >,
    /// Called once, from any thread, when no other call is running or will come. That can be after a
    /// shutdown has returned, and it also happens if opening fails.
    pub release: Option<unsafe extern "C" fn(context: usize)>,
}

/// Says that a sink's call has failed. If `seq` is that of an event which is being delivered, those
/// before it are confirmed, and with `is_final` it becomes a dead letter. Otherwise give 0.
/// For a worker's handler, `seq` is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn oplog_reply_fail(
    reply: *mut OplogReply,
    seq: u64,
    is_final: bool,
    message: *const c_char,
    message_len: usize,
) {
    if let Some(reply) = unsafe { reply.as_mut() } {
        let message = unsafe { items(message.cast(), message_len) }.unwrap_or_default();
        let message = String::from_utf8_lossy(message).into();
        reply.failure = Some(Failure {
            seq,
            is_final,
            message,
        });
    }
}

pub struct ForeignSink(pub OplogSink);

impl Drop for ForeignSink {
    fn drop(&mut self) {
        if let Some(release) = self.0.release {
            unsafe { release(self.0.context) };
        }
    }
}

fn with_text<T>(instance: InstanceId, call: impl FnOnce(OplogBytes) -> T) -> T {
    call(OplogBytes::of(instance.to_string().as_bytes()))
}

impl Sink for ForeignSink {
    fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let deliver = self.0.deliver.ok_or("it has no deliver function")?;
        let events = Vec::from_iter(delivery.events.iter().map(OplogEvent::of));
        let mut reply = OplogReply::default();
        with_text(delivery.instance, |instance| unsafe {
            deliver(
                self.0.context,
                instance,
                delivery.shard,
                events.as_ptr(),
                events.len(),
                &mut reply,
            );
        });
        let Some(Failure {
            seq,
            is_final,
            message,
        }) = reply.failure
        else {
            return Ok(());
        };
        Err(
            match delivery.events.iter().find(|event| event.seq == seq) {
                Some(event) if is_final => EventError::reject(event, message).into(),
                Some(event) => EventError::retry(event, message).into(),
                None => message.into(),
            },
        )
    }

    fn last_confirmed(&self, instance: InstanceId, shard: u32) -> Result<Option<u64>, BoxError> {
        let Some(ask) = self.0.last_confirmed else {
            return Ok(None);
        };
        let (mut seq, mut reply) = (0, OplogReply::default());
        let knows = with_text(instance, |instance| unsafe {
            ask(self.0.context, instance, shard, &mut seq, &mut reply)
        });
        match reply.failure {
            Some(failure) => Err(failure.message.into()),
            None => Ok(knows.then_some(seq)),
        }
    }

    fn passes_hole(&self, hole: &Hole) -> Result<bool, BoxError> {
        let Some(ask) = self.0.passes_hole else {
            return Ok(false);
        };
        let (first_seq, count) = (hole.seqs.start, hole.seqs.end - hole.seqs.start);
        Ok(with_text(hole.instance, |instance| unsafe {
            ask(self.0.context, instance, hole.shard, first_seq, count)
        }))
    }
}
