//! Forwarding to JetStream: a message for each event, on a subject for each shard or below it.
//!
//! JetStream judges each message alone, so in a plain pipeline a later one could be stored after an
//! earlier one was refused or lost. Events therefore go in atomic batches, or else one at a time.

use std::collections::HashMap;
use std::path::PathBuf;
use std::slice;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use async_nats::connection::State;
use async_nats::jetstream;
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::{Config, Info, RawMessageErrorKind, RetentionPolicy};
use async_nats::{Client, HeaderMap, header};
use oplog_spool::BoxError;
use oplog_spool::ingest::{AsyncSink, Delivery, EventError, Hole, InstanceId, StoredEvent};
use prometheus::IntCounter;
use tokio::sync::Semaphore;
use tokio::task;

use crate::checkpoints::{Checkpoint, Checkpoints};
use crate::conflicts::Tracker;
use crate::message;
use crate::stream::{
    get_last_message, has_atomic_batches, is_too_large, refusal, search_last_message,
};
use crate::subjects::Subjects;

/// The most messages that a server takes in one atomic batch.
pub const MAX_BATCH_EVENTS: usize = 1000;
/// A stream takes 50 batches at a time, from all of its publishers.
const BATCHES_AT_ONCE: usize = 16;
/// Has the expected sequence apply to a filter, and not to the message's own subject.
const EXPECTED_FILTER_HEADER: &str = "Nats-Expected-Last-Subject-Sequence-Subject";
/// Starts the message of each failure during an outage.
pub const NOT_CONNECTED: &str = "not connected to NATS";

pub struct JetStreamSink {
    client: Client,
    jetstream: jetstream::Context,
    subjects: Subjects,
    checkpoint_directory: PathBuf,
    tracker: Option<Arc<Tracker>>,
    duplicate_counter: IntCounter,
    /// All shards start at once, and only one should create the stream.
    creating: tokio::sync::Mutex<()>,
    batches: Semaphore,
    next_batch_number: AtomicU64,
    known: Mutex<Known>,
}

/// What was found when a shard last asked, and has been acknowledged since.
#[derive(Default)]
struct Known {
    takes_batches: bool,
    /// Whether messages stay until a limit removes them, and not only until they are consumed.
    keeps_messages: bool,
    max_message_bytes: Option<usize>,
    subjects: HashMap<String, SubjectState>,
}

#[derive(Default)]
struct SubjectState {
    /// The stream sequence of the last message that matches the shard's filter, or 0.
    last_sequence: u64,
    /// That of the shard's last event on any subject, even if it has been removed since, or 0.
    last_event_sequence: u64,
    checkpoints: Checkpoints,
    /// What the subject's checkpoint file holds.
    saved_checkpoints: Checkpoints,
    has_save_failed: bool,
}

/// What the stream holds for an event that it has acknowledged.
enum Stored {
    Present,
    /// The stream's limits have removed it since.
    Removed,
    /// It has the idempotency key of an earlier event, and was dropped.
    AsOtherEvent,
}

impl Known {
    fn get_subject_mut(&mut self, subject: &str) -> &mut SubjectState {
        self.subjects.entry(subject.into()).or_default()
    }
}

impl JetStreamSink {
    pub fn new(
        client: Client,
        subjects: Subjects,
        checkpoint_directory: PathBuf,
        tracker: Option<Arc<Tracker>>,
        duplicate_counter: IntCounter,
    ) -> JetStreamSink {
        // So that no batch has the ID of one that an earlier run left unfinished.
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        JetStreamSink {
            jetstream: jetstream::new(client.clone()),
            client,
            subjects,
            checkpoint_directory,
            tracker,
            duplicate_counter,
            creating: tokio::sync::Mutex::default(),
            batches: Semaphore::new(BATCHES_AT_ONCE),
            next_batch_number: AtomicU64::new(now.as_micros() as u64),
            known: Mutex::default(),
        }
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("nothing panics under this lock")
    }

    /// 2.12.0 has batches too, but refuses an ID in one.
    fn server_has_batches(&self) -> bool {
        self.client.is_server_compatible(2, 12, 1)
    }

    async fn open_stream(&self) -> Result<jetstream::stream::Stream> {
        // The server's version is known only once it has been reached.
        ensure!(
            self.client.connection_state() == State::Connected,
            "waiting for the connection"
        );
        let config = Config {
            name: self.subjects.stream.clone(),
            subjects: self.subjects.get_stream_subjects(),
            allow_atomic_publish: self.server_has_batches(),
            ..Config::default()
        };
        let _turn = self.creating.lock().await;
        let stream = self.jetstream.get_or_create_stream(config).await;
        stream.with_context(|| format!("cannot open the stream {}", self.subjects.stream))
    }

    fn get_checkpoint_path(&self, subject: &str) -> PathBuf {
        self.checkpoint_directory
            .join(format!("{subject}.checkpoints"))
    }

    async fn load_checkpoints(&self, subject: &str) -> Result<()> {
        if self.known().subjects.contains_key(subject) {
            return Ok(());
        }
        let path = self.get_checkpoint_path(subject);
        let load = move || {
            Checkpoints::load(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let checkpoints = task::spawn_blocking(load).await??;
        let mut known = self.known();
        let state = known.get_subject_mut(subject);
        (state.saved_checkpoints, state.checkpoints) = (checkpoints.clone(), checkpoints);
        Ok(())
    }

    /// A failure must not stop delivery, which is what frees a full disk.
    async fn save_checkpoints(&self, subject: &str) -> Result<()> {
        let (checkpoints, is_rewound) = match self.known().get_subject_mut(subject) {
            state if state.checkpoints == state.saved_checkpoints => return Ok(()),
            state => (
                state.checkpoints.clone(),
                state.checkpoints.get_last_seq() < state.saved_checkpoints.get_last_seq(),
            ),
        };
        let path = self.get_checkpoint_path(subject);
        let save = move || checkpoints.save(&path, is_rewound).map(|()| checkpoints);
        let result = task::spawn_blocking(save).await?;
        let mut known = self.known();
        let state = known.get_subject_mut(subject);
        let had_failed = std::mem::replace(&mut state.has_save_failed, result.is_err());
        match result {
            Ok(checkpoints) => state.saved_checkpoints = checkpoints,
            Err(_) if had_failed => {}
            Err(error) => {
                tracing::warn!(%error, subject, "cannot save the checkpoints; it will be retried")
            }
        }
        Ok(())
    }

    async fn last_seq(&self, subject: &str) -> Result<Option<u64>> {
        let mut stream = self.open_stream().await?;
        self.subjects.check_stream(&stream.cached_info().config)?;
        let (filter, other_filter) = self.subjects.get_filters(subject);
        let last = get_last_message(&stream, &filter).await?;
        // The stream compares `Nats-Expected-Last-Subject-Sequence` with this, even if it is wrong.
        let reported_sequence = last.as_ref().map_or(0, |last| last.sequence);
        let last = match last {
            None => search_last_message(&stream, &filter).await?,
            last => last,
        };
        let candidates = [last, get_last_message(&stream, &other_filter).await?];
        let last = candidates
            .into_iter()
            .flatten()
            .max_by_key(|last| last.sequence);
        if let Some(tracker) = self.tracker.clone() {
            let (subject, sequence) = (
                subject.to_owned(),
                last.as_ref().map_or(0, |last| last.sequence),
            );
            task::spawn_blocking(move || tracker.observe_last_sequence(&subject, sequence)).await?;
        }
        // A delete marker replaces the last message of a subject, and is not an event.
        let is_event =
            |last: &StreamMessage| last.headers.get(header::NATS_MARKER_REASON).is_none();
        if !last.as_ref().is_some_and(is_event) {
            // A message that expired after the stream was opened would look lost.
            stream.info().await?;
        }
        let Info { config, state, .. } = stream.cached_info();
        let mut known = self.known();
        known.takes_batches = has_atomic_batches(config);
        known.keeps_messages = config.retention == RetentionPolicy::Limits;
        known.max_message_bytes = usize::try_from(config.max_message_size)
            .ok()
            .filter(|&max| max > 0);
        let keeps_messages = known.keeps_messages;
        let SubjectState {
            last_sequence,
            last_event_sequence,
            checkpoints,
            ..
        } = known.get_subject_mut(subject);
        *last_sequence = reported_sequence;
        let removed_seq = checkpoints.mark_removed(state.first_sequence);

        let checkpoint = match last.filter(is_event) {
            Some(last) => {
                let seq = message::parse_seq(&last.headers)
                    .with_context(|| format!("the last message on {subject} has no Audit-Seq"))?;
                checkpoints.extend_over_duplicates(Checkpoint {
                    event_seq: seq,
                    stream_sequence: last.sequence,
                })
            }
            None if !keeps_messages => return Ok(None),
            // Nothing was delivered yet, or only by a release that saved no checkpoints.
            None if checkpoints.is_empty() => return Ok((state.first_sequence <= 1).then_some(0)),
            None => Checkpoint {
                event_seq: removed_seq.unwrap_or(0),
                stream_sequence: 0,
            },
        };
        *last_event_sequence = checkpoint.stream_sequence;
        checkpoints.insert(checkpoint);
        Ok(Some(checkpoint.event_seq))
    }

    /// Has the stream refuse the message unless it still has the one before. Otherwise a message
    /// that is sent just after NATS has lost some would hide that they are missing.
    fn expect_previous(&self, subject: &str, headers: &mut HeaderMap) {
        let known = self.known();
        if let Some(state) = known.subjects.get(subject).filter(|_| known.keeps_messages) {
            headers.insert(
                header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE,
                state.last_sequence.to_string(),
            );
            if self.subjects.has_tenant_token {
                headers.insert(EXPECTED_FILTER_HEADER, self.subjects.get_filters(subject).0);
            }
        }
    }

    /// Sends the last of `events`, and waits until it is stored with the others, which it commits.
    async fn publish(
        &self,
        subject: &str,
        headers: HeaderMap,
        events: &[StoredEvent<'_>],
    ) -> Result<()> {
        let event = &events[events.len() - 1];
        let (to, body) = (
            self.subjects.get_event_subject(subject, event.tenant_id),
            event.body.to_vec().into(),
        );
        let acknowledgement = self
            .jetstream
            .publish_with_headers(to, headers, body)
            .await?
            .await?;
        // A cluster remembers the ID of a message that it refused, and calls a retry a duplicate.
        // Only a stored message has a sequence number.
        ensure!(
            acknowledgement.sequence > 0,
            "the stream has seen its ID but not stored it, as when the stream is full"
        );
        let sequence = acknowledgement.sequence;
        let has_key = event.idempotency_key.is_some();
        let stored = match acknowledgement.duplicate {
            true if self.known().keeps_messages => {
                self.find_original(subject, event, sequence).await?
            }
            true if has_key => Stored::AsOtherEvent,
            _ => Stored::Present,
        };
        let mut known = self.known();
        let state = known.get_subject_mut(subject);
        match stored {
            Stored::Present => {
                (state.last_sequence, state.last_event_sequence) = (sequence, sequence);
                if let Some(tracker) = &self.tracker {
                    tracker.record_delivery(subject, events, sequence);
                }
            }
            Stored::Removed => state.last_event_sequence = sequence,
            Stored::AsOtherEvent => self.duplicate_counter.inc(),
        }
        state.checkpoints.insert(Checkpoint {
            event_seq: event.seq,
            stream_sequence: state.last_event_sequence,
        });
        Ok(())
    }

    /// Looks at the message at `sequence`, whose ID `event` has repeated. The stream remembers the ID of a
    /// deleted message too, so an event without a key fails until it can replace that message.
    async fn find_original(
        &self,
        subject: &str,
        event: &StoredEvent<'_>,
        sequence: u64,
    ) -> Result<Stored> {
        let stream = self
            .jetstream
            .get_stream_no_info(&self.subjects.stream)
            .await?;
        let original = match stream.get_raw_message(sequence).await {
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => {
                if event.idempotency_key.is_some() {
                    return Ok(Stored::AsOtherEvent);
                }
                ensure!(
                    sequence < stream.get_info().await?.state.first_sequence,
                    "message {sequence} was deleted, and the stream rejects its ID until duplicate_window has passed"
                );
                return Ok(Stored::Removed);
            }
            original => original?,
        };
        let is_own_shard = original.subject.split('.').take(3).eq(subject.split('.'));
        let is_same_event =
            is_own_shard && message::parse_seq(&original.headers) == Some(event.seq);
        Ok(if is_same_event || event.idempotency_key.is_none() {
            Stored::Present
        } else {
            Stored::AsOtherEvent
        })
    }

    async fn publish_batch(
        &self,
        subject: &str,
        delivery: &Delivery<'_>,
        events: &[StoredEvent<'_>],
    ) -> Result<()> {
        let _turn = self.batches.acquire().await?;
        let number = self.next_batch_number.fetch_add(1, Relaxed);
        let id = format!("{}-{number:x}", delivery.instance);
        for (event, place) in events.iter().zip(1..) {
            let mut headers = message::headers(&self.subjects.stream, delivery, event);
            headers.insert(header::NATS_BATCH_ID, id.as_str());
            headers.insert(header::NATS_BATCH_SEQUENCE, place.to_string());
            if place == 1 {
                self.expect_previous(subject, &mut headers);
            }
            if place == events.len() {
                headers.insert(header::NATS_BATCH_COMMIT, header::NATS_BATCH_COMMIT_FINAL);
                self.publish(subject, headers, events).await?;
            } else {
                let (to, body) = (
                    self.subjects.get_event_subject(subject, event.tenant_id),
                    event.body.to_vec().into(),
                );
                self.client.publish_with_headers(to, headers, body).await?;
            }
        }
        Ok(())
    }

    async fn publish_events(&self, subject: &str, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let mut rest = delivery.events;
        while !rest.is_empty() {
            let events;
            (events, rest) = rest.split_at(self.next_batch(rest).len().max(1));
            if events.len() > 1 {
                match self.publish_batch(subject, delivery, events).await {
                    Ok(()) => continue,
                    // One repeated ID is enough, and then only each alone can tell which.
                    Err(error) if refusal(&error).is_some() || is_too_large(&error) => {}
                    Err(error) => return Err(self.failure_at(&events[0], error)),
                }
            }
            for event in events {
                let mut headers = message::headers(&self.subjects.stream, delivery, event);
                self.expect_previous(subject, &mut headers);
                let published = self.publish(subject, headers, slice::from_ref(event)).await;
                published.map_err(|error| self.failure_at(event, error))?;
            }
        }
        Ok(())
    }

    /// The first of `events` that can go in a batch, with none that may be too large among them.
    fn next_batch<'a>(&self, events: &'a [StoredEvent<'a>]) -> &'a [StoredEvent<'a>] {
        let known = self.known();
        let max_bytes = self
            .client
            .max_payload()
            .min(known.max_message_bytes.unwrap_or(usize::MAX));
        let most = if known.takes_batches {
            MAX_BATCH_EVENTS
        } else {
            0
        };
        let fits = |event: &&StoredEvent<'_>| {
            event.body.len()
                + message::header_bytes(event.tenant_id)
                + self.subjects.get_extra_header_bytes()
                <= max_bytes
        };
        &events[..events.iter().take(most).take_while(fits).count()]
    }

    /// The whole cause, in one line.
    fn describe(&self, error: &anyhow::Error) -> String {
        match self.client.connection_state() {
            State::Connected => format!("{error:#}"),
            _ => format!("{NOT_CONNECTED}: {error:#}"),
        }
    }

    fn failure_at(&self, event: &StoredEvent<'_>, error: anyhow::Error) -> BoxError {
        let is_too_large = is_too_large(&error);
        let reason = self.describe(&error.context(format!("cannot publish event {}", event.seq)));
        match is_too_large {
            true => EventError::reject(event, reason).into(),
            false => EventError::retry(event, reason).into(),
        }
    }
}

impl AsyncSink for JetStreamSink {
    async fn deliver(&self, delivery: &Delivery<'_>) -> Result<(), BoxError> {
        let subject = self
            .subjects
            .get_shard_subject(delivery.instance, delivery.shard);
        if let Some(state) = self.known().subjects.get_mut(&subject)
            && state.checkpoints.is_empty()
        {
            // The subject is empty, and `last_seq` found no earlier event to be lost.
            state.checkpoints.insert(Checkpoint {
                event_seq: delivery.events[0].seq - 1,
                stream_sequence: 0,
            });
        }
        let result = self.publish_events(&subject, delivery).await;
        self.save_checkpoints(&subject).await?;
        result
    }

    /// JetStream forgets a `Nats-Msg-Id` after its duplicate window, which an outage can outlast.
    async fn last_confirmed(
        &self,
        instance: InstanceId,
        shard: u32,
    ) -> Result<Option<u64>, BoxError> {
        let subject = self.subjects.get_shard_subject(instance, shard);
        self.load_checkpoints(&subject).await?;
        let last = self.last_seq(&subject).await;
        self.save_checkpoints(&subject).await?;
        last.map_err(|error| self.describe(&error).into())
    }

    fn wants_lost_events(&self) -> bool {
        self.known().keeps_messages
    }

    /// Its events are lost already, and those after it should not wait.
    async fn passes_hole(&self, _: &Hole) -> Result<bool, BoxError> {
        Ok(true)
    }
}
