//! The activity stream, `<stream>-activity`, which holds every instance's summaries.
//!
//! A summary is one or more messages on `<stream>-activity.<instance>`, each a run of encoded spans.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_nats::jetstream;
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::{Config, RawMessageErrorKind, Stream};
use oplog_spool::bson::DateTime;

use super::span::{ENCODED_SPAN_BYTES, Span, SpanTable};

const MAX_STREAM_BYTES: i64 = 256 << 20;
const MAX_MESSAGE_BYTES: usize = 512 << 10;
/// A summary is stored after its events were accepted, by clocks that differ by less than this.
const MAX_CLOCK_SKEW_MS: i64 = 1000;
const MAX_OWN_MESSAGES: usize = 10_000;
const SLICE_TIME: Duration = Duration::from_millis(500);

/// A tenant, and the other instance that wrote for it.
pub type Conflict = (String, String);

pub struct Activity {
    jetstream: jetstream::Context,
    event_stream: String,
    name: String,
    instance: String,
    /// `None` after an error, since the stream may have been deleted.
    stream: Option<Stream>,
    /// When each of this run's recent messages was published, so that a comparison need not fetch it.
    own_messages: BTreeMap<u64, i64>,
}

/// A comparison of some spans with the summaries, from the newest back.
pub struct Comparison {
    /// The next summary's sequence, or 0 once it is done.
    next_sequence: u64,
    /// Those that are found and not yet reported.
    pub conflicts: BTreeSet<Conflict>,
    /// Whether the stream's limits have removed summaries that could conflict.
    pub is_incomplete: bool,
}

impl Comparison {
    fn starting_at(next_sequence: u64) -> Comparison {
        Comparison {
            next_sequence,
            conflicts: BTreeSet::new(),
            is_incomplete: false,
        }
    }

    pub fn is_done(&self) -> bool {
        self.next_sequence == 0
    }
}

impl Activity {
    pub fn new(jetstream: jetstream::Context, event_stream: &str, instance: String) -> Activity {
        Activity {
            jetstream,
            event_stream: event_stream.into(),
            name: format!("{event_stream}-activity"),
            instance,
            stream: None,
            own_messages: BTreeMap::new(),
        }
    }

    async fn take_stream(&mut self) -> Result<Stream> {
        if let Some(stream) = self.stream.take() {
            return Ok(stream);
        }
        self.own_messages.clear();
        let events = self.jetstream.get_stream(&self.event_stream).await?;
        let config = Config {
            name: self.name.clone(),
            subjects: vec![format!("{}.*", self.name)],
            max_bytes: MAX_STREAM_BYTES,
            num_replicas: events.cached_info().config.num_replicas,
            ..Config::default()
        };
        let stream = self.jetstream.get_or_create_stream(config).await;
        stream.with_context(|| format!("cannot open the stream {}", self.name))
    }

    /// Returns its comparison with the earlier summaries.
    pub async fn publish_summary(&mut self, table: &SpanTable) -> Result<Comparison> {
        let stream = self.take_stream().await?;
        let mut bytes = Vec::with_capacity(table.spans.len() * ENCODED_SPAN_BYTES);
        for (&tenant_hash, (_, span)) in &table.spans {
            span.encode(tenant_hash, &mut bytes);
        }
        let max_spans =
            self.jetstream.client().max_payload().min(MAX_MESSAGE_BYTES) / ENCODED_SPAN_BYTES;
        let subject = format!("{}.{}", self.name, self.instance);
        let mut last_sequence = 0;
        for chunk in bytes.chunks(max_spans.max(1) * ENCODED_SPAN_BYTES) {
            let published = async {
                self.jetstream
                    .publish(subject.clone(), chunk.to_vec().into())
                    .await?
                    .await
            };
            let acknowledgement = published
                .await
                .with_context(|| format!("cannot publish on {subject}"))?;
            last_sequence = acknowledgement.sequence;
            // Only a recreated stream has lower sequences.
            self.own_messages.split_off(&last_sequence);
            self.own_messages
                .insert(last_sequence, DateTime::now().timestamp_millis());
            if self.own_messages.len() > MAX_OWN_MESSAGES {
                self.own_messages.pop_first();
            }
        }
        self.stream = Some(stream);
        Ok(Comparison::starting_at(last_sequence))
    }

    /// For spans that are not published, and so are compared with every summary.
    pub async fn start_comparison(&mut self) -> Result<Comparison> {
        let stream = self.take_stream().await?;
        let last_sequence = stream.get_info().await?.state.last_sequence;
        self.stream = Some(stream);
        Ok(Comparison::starting_at(last_sequence))
    }

    /// Reads summaries for up to [`SLICE_TIME`], so that a long history delays no report. A span can conflict
    /// only if it was delivered after the other's first event was accepted, so older summaries end it.
    pub async fn continue_comparison(
        &mut self,
        table: &SpanTable,
        comparison: &mut Comparison,
    ) -> Result<()> {
        let start_time = table
            .find_first_time()
            .map_or(i64::MAX, |time| time - MAX_CLOCK_SKEW_MS);
        let (stream, deadline) = (self.take_stream().await?, Instant::now() + SLICE_TIME);
        while !comparison.is_done() && Instant::now() < deadline {
            let sequence = comparison.next_sequence;
            let time = match self.own_messages.get(&sequence) {
                Some(&time) => time,
                None => match stream.get_raw_message(sequence).await {
                    Ok(message) => self.compare_message(&message, table, comparison),
                    Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => {
                        comparison.is_incomplete = true;
                        i64::MIN
                    }
                    Err(error) => {
                        return Err(error)
                            .with_context(|| format!("cannot read the stream {}", self.name));
                    }
                },
            };
            comparison.next_sequence = if time < start_time { 0 } else { sequence - 1 };
        }
        self.stream = Some(stream);
        Ok(())
    }

    /// Returns when the message was stored, in milliseconds since 1970.
    fn compare_message(
        &self,
        message: &StreamMessage,
        table: &SpanTable,
        comparison: &mut Comparison,
    ) -> i64 {
        let (_, instance) = message.subject.rsplit_once('.').unwrap_or_default();
        for (tenant_hash, other) in message.payload.as_chunks().0.iter().map(Span::decode) {
            if instance != self.instance
                && let Some((tenant_id, own)) = table.spans.get(&tenant_hash)
                && own.conflicts_with(&other)
            {
                comparison
                    .conflicts
                    .insert((tenant_id.to_string(), instance.into()));
            }
        }
        (message.time.unix_timestamp_nanos() / 1_000_000) as i64
    }
}
