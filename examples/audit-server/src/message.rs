//! The subject and the headers of an event's message.

use std::fmt::Write;

use async_nats::{HeaderMap, HeaderName, header};
use oplog_spool::ingest::{Delivery, StoredEvent};
use percent_encoding::{NON_ALPHANUMERIC, PercentEncode, percent_decode_str, utf8_percent_encode};
use ring::digest::{Context, SHA256};

const TENANT_HEADER: &str = "Audit-Tenant";
const SEQ_HEADER: &str = "Audit-Seq";
const TIME_HEADER: &str = "Audit-Time";
/// More than all the headers take, apart from the tenant ID.
const FIXED_HEADER_BYTES: usize = 512;
/// NATS closes the connection at a subject of 4 KiB, and keeps each subject in memory.
const MAX_TENANT_TOKEN_BYTES: usize = 256;

/// NATS counts headers in a message's size.
pub fn header_bytes(tenant_id: &str) -> usize {
    FIXED_HEADER_BYTES + escape(tenant_id).map(str::len).sum::<usize>()
}

pub fn headers(stream: &str, delivery: &Delivery<'_>, event: &StoredEvent<'_>) -> HeaderMap {
    let (mut headers, name) = (HeaderMap::new(), HeaderName::from_static);
    let message_id = match event.idempotency_key {
        Some(key) => format!(
            "key-{}",
            compute_digest(&[escape(event.tenant_id).to_string().as_str(), " ", key])
        ),
        None => delivery.key(event),
    };
    headers.insert(header::NATS_MESSAGE_ID, message_id);
    headers.insert(header::NATS_EXPECTED_STREAM, stream);
    headers.insert(name(TENANT_HEADER), escape(event.tenant_id).to_string());
    headers.insert(name(SEQ_HEADER), event.seq.to_string());
    headers.insert(name(TIME_HEADER), event.time.timestamp_millis().to_string());
    headers
}

pub fn parse_seq(headers: &HeaderMap) -> Option<u64> {
    headers.get(SEQ_HEADER)?.as_str().parse().ok()
}

/// The tenant's ID, and the event's time in milliseconds.
pub fn parse_tenant_and_time(headers: &HeaderMap) -> Option<(String, i64)> {
    let tenant_id = percent_decode_str(headers.get(TENANT_HEADER)?.as_str())
        .decode_utf8()
        .ok()?;
    Some((
        tenant_id.into(),
        headers.get(TIME_HEADER)?.as_str().parse().ok()?,
    ))
}

/// The last token of a tenant's subject. An escaped ID has no `_`, so the two forms cannot collide.
pub fn encode_tenant_token(tenant_id: &str) -> String {
    match escape(tenant_id).to_string() {
        token if (1..=MAX_TENANT_TOKEN_BYTES).contains(&token.len()) => token,
        _ => format!("_{}", compute_digest(&[tenant_id])),
    }
}

/// The first 16 bytes of the SHA-256 of `parts`, in hexadecimal.
fn compute_digest(parts: &[&str]) -> String {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(part.as_bytes());
    }
    let mut digits = String::new();
    for byte in &context.finish().as_ref()[..16] {
        write!(digits, "{byte:02x}").expect("writing to a String cannot fail");
    }
    digits
}

/// Leaves only letters and digits, so that no ID can end a header or look like one.
fn escape(tenant_id: &str) -> PercentEncode<'_> {
    utf8_percent_encode(tenant_id, NON_ALPHANUMERIC)
}
