//! Events, and their BSON.
//!
//! An event is encoded straight into its batch's buffer, since an allocation for each would cost
//! more than all the rest. Its numbers come first, where the worker can fill them in later.

use std::fmt;

use bson::DateTime;
use bson::spec::{BinarySubtype, ElementType};

use crate::format::document;
use crate::format::fields::Fields;

const SEQ_OFFSET: usize = 4 + "_seq_".len();
const BATCH_ID_OFFSET: usize = SEQ_OFFSET + 8 + "_batch_id_".len();
/// The size of an event whose tenant ID and body are empty.
pub(super) const OVERHEAD: usize = 77;
/// What an idempotency key adds to that, beside its own bytes.
const KEY_OVERHEAD: usize = "_idempotency_key_".len() + 5;

/// An event for [`Ingest::submit_batch`](super::Ingest::submit_batch).
#[derive(Clone, Copy)]
pub struct NewEvent<'a> {
    /// Its contents.
    pub body: &'a [u8],
    /// The submitter's own ID for the event. Ingest only stores it, so that the sink can drop a retry.
    pub idempotency_key: Option<&'a str>,
}

impl NewEvent<'_> {
    #[inline]
    pub(super) fn get_stored_len(&self, tenant_id: &str) -> usize {
        let key_len = self
            .idempotency_key
            .map_or(0, |key| KEY_OVERHEAD + key.len());
        OVERHEAD + tenant_id.len() + self.body.len() + key_len
    }
}

/// Leaves out the body, which does not belong in logs.
impl fmt::Debug for NewEvent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut event = f.debug_struct("NewEvent");
        event
            .field("idempotency_key", &self.idempotency_key)
            .finish_non_exhaustive()
    }
}

/// An event that was not stored, handed back to its submitter.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The tenant that it belongs to.
    pub tenant_id: String,
    /// Its contents.
    pub body: Vec<u8>,
}

impl Event {
    pub(super) fn new(tenant_id: &str, body: &[u8]) -> Event {
        Event {
            tenant_id: tenant_id.into(),
            body: body.into(),
        }
    }
}

/// Leaves out the body, which does not belong in logs.
impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut event = f.debug_struct("Event");
        event
            .field("tenant_id", &self.tenant_id)
            .finish_non_exhaustive()
    }
}

/// An event as a shard stores it.
#[derive(Clone, Copy)]
pub struct StoredEvent<'a> {
    /// Its number in its shard, which rises in the order of submission.
    pub seq: u64,
    /// The `seq` of the first event of the batch in which it was written.
    pub batch_id: u64,
    /// When it was submitted.
    pub time: DateTime,
    /// The tenant that it belongs to.
    pub tenant_id: &'a str,
    /// Its contents.
    pub body: &'a [u8],
    /// The [`NewEvent::idempotency_key`] that it was submitted with.
    pub idempotency_key: Option<&'a str>,
}

impl<'a> StoredEvent<'a> {
    /// Reads a record of a shard's spool, or returns `None` if it is not an event.
    pub fn parse(record: &'a [u8]) -> Option<StoredEvent<'a>> {
        let mut fields = Fields::of(record);
        let mut next = |key: &str, kind| {
            fields
                .next()
                .filter(|field| field.key == key.as_bytes() && field.kind == kind)
        };
        let number = |value: &[u8]| value.try_into().ok().map(i64::from_le_bytes);
        Some(StoredEvent {
            seq: number(next("seq", ElementType::Int64)?.value)?.cast_unsigned(),
            batch_id: number(next("batch_id", ElementType::Int64)?.value)?.cast_unsigned(),
            time: DateTime::from_millis(number(next("time", ElementType::DateTime)?.value)?),
            tenant_id: str::from_utf8(next("tenant_id", ElementType::String)?.text()?).ok()?,
            body: next("body", ElementType::Binary)?.value.get(5..)?,
            idempotency_key: next("idempotency_key", ElementType::String)
                .and_then(|field| str::from_utf8(field.text()?).ok()),
        })
    }
}

/// Leaves out the body, which does not belong in logs.
impl fmt::Debug for StoredEvent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut event = f.debug_struct("StoredEvent");
        event
            .field("seq", &self.seq)
            .field("tenant_id", &self.tenant_id)
            .finish_non_exhaustive()
    }
}

/// Appends an event, whose size has been checked, with zeros for its numbers.
#[inline]
pub(super) fn encode(out: &mut Vec<u8>, time: DateTime, tenant_id: &str, event: &NewEvent<'_>) {
    let len = |len: usize| (len as u32).to_le_bytes();
    let (size, body) = (event.get_stored_len(tenant_id), event.body);
    out.reserve(size);
    out.extend(len(size));
    push_field(out, ElementType::Int64, "seq", &[&[0; 8]]);
    push_field(out, ElementType::Int64, "batch_id", &[&[0; 8]]);
    push_field(
        out,
        ElementType::DateTime,
        "time",
        &[&time.timestamp_millis().to_le_bytes()],
    );
    push_field(
        out,
        ElementType::String,
        "tenant_id",
        &[&len(tenant_id.len() + 1), tenant_id.as_bytes(), &[0]],
    );
    push_field(
        out,
        ElementType::Binary,
        "body",
        &[&len(body.len()), &[BinarySubtype::Generic.into()], body],
    );
    if let Some(key) = event.idempotency_key {
        push_field(
            out,
            ElementType::String,
            "idempotency_key",
            &[&len(key.len() + 1), key.as_bytes(), &[0]],
        );
    }
    out.push(0);
}

#[inline(always)]
fn push_field(out: &mut Vec<u8>, kind: ElementType, key: &str, value: &[&[u8]]) {
    out.push(kind as u8);
    out.extend_from_slice(key.as_bytes());
    out.push(0);
    value.iter().for_each(|part| out.extend_from_slice(part));
}

/// Numbers the events of a batch from `first_seq`.
pub(super) fn number(mut batch: &mut [u8], first_seq: u64) {
    let mut seq = first_seq;
    while let Some(len) = document::stated_len(batch) {
        batch[SEQ_OFFSET..][..8].copy_from_slice(&seq.to_le_bytes());
        batch[BATCH_ID_OFFSET..][..8].copy_from_slice(&first_seq.to_le_bytes());
        batch = &mut batch[len..];
        seq += 1;
    }
}
