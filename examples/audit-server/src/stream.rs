//! What the stream holds and supports, and what its errors mean.

use std::error::Error;
use std::ops::Range;

use anyhow::{Context, Result};
use async_nats::jetstream::context::{PublishError, PublishErrorKind};
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::{Config, LastRawMessageErrorKind, RawMessageErrorKind};
use async_nats::jetstream::{self, ErrorCode};

/// The leader answers this. A direct get could come from a replica that is behind.
pub async fn get_last_message(
    stream: &jetstream::stream::Stream,
    filter: &str,
) -> Result<Option<StreamMessage>> {
    match stream.get_last_raw_message_by_subject(filter).await {
        Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
        last => Ok(Some(last.with_context(|| {
            format!("cannot read the last message on {filter}")
        })?)),
    }
}

pub async fn find_first_message(
    stream: &jetstream::stream::Stream,
    filter: &str,
    sequences: &Range<u64>,
) -> Result<Option<StreamMessage>> {
    match stream
        .get_first_raw_message_by_subject(filter, sequences.start)
        .await
    {
        Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
        result => {
            let message = result.with_context(|| format!("cannot read a message on {filter}"))?;
            Ok(Some(message).filter(|message| message.sequence < sequences.end))
        }
    }
}

/// Finds the last message on `subject` by binary search. NATS 2.10 can report that a subject has no
/// last message after that one was deleted, although earlier ones remain.
pub async fn search_last_message(
    stream: &jetstream::stream::Stream,
    subject: &str,
) -> Result<Option<StreamMessage>> {
    let mut last = None;
    // The sequences at which a later message than `last` can be.
    let (mut start, mut end) = (1, stream.cached_info().state.last_sequence + 1);
    while start < end {
        // One request suffices for an empty subject.
        let from_sequence = if last.is_some() {
            start.midpoint(end)
        } else {
            start
        };
        match find_first_message(stream, subject, &(from_sequence..u64::MAX)).await? {
            None => end = from_sequence,
            Some(message) => {
                start = message.sequence.max(from_sequence) + 1;
                last = Some(message);
            }
        }
    }
    Ok(last)
}

/// Whether the stream takes batches, and never stores a message of one after dropping another.
pub fn has_atomic_batches(config: &Config) -> bool {
    // Before 2.14.11, an unreplicated stream ignores a message that fails during the commit, as at
    // an account's storage limit, and stores the following ones.
    let min_version = if config.num_replicas > 1 {
        [2, 12, 1]
    } else {
        [2, 14, 11]
    };
    // The version of the stream's leader, which need not be the server that the client connected to.
    let version = config
        .metadata
        .get("_nats.ver")
        .and_then(|version| parse_version(version));
    config.allow_atomic_publish && version >= Some(min_version)
}

fn parse_version(version: &str) -> Option<[u32; 3]> {
    let mut numbers = version
        .split(['.', '-', '+'])
        .map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

/// The server's code, if it answered with a refusal.
pub fn refusal(error: &anyhow::Error) -> Option<ErrorCode> {
    let cause = error.downcast_ref::<PublishError>()?.source()?;
    Some(cause.downcast_ref::<jetstream::Error>()?.error_code())
}

/// The one refusal that is about the event itself, and that waiting cannot cure.
pub fn is_too_large(error: &anyhow::Error) -> bool {
    let codes = [
        ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM,
        ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM,
    ];
    let kind = error.downcast_ref().map(PublishError::kind);
    kind == Some(PublishErrorKind::MaxPayloadExceeded)
        || refusal(error).is_some_and(|code| codes.contains(&code))
}
