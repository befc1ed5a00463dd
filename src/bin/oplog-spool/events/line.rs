//! An event or a dead letter as a line of JSON. It goes through BSON, so that text is escaped as `dump` does it.

use anyhow::{Context, Result};
use oplog_spool::bson::raw::CStr;
use oplog_spool::bson::spec::BinarySubtype;
use oplog_spool::bson::{DateTime, RawBinaryRef, RawDocumentBuf, cstr, rawdoc};
use oplog_spool::ingest::{DeadLetter, StoredEvent};
use oplog_spool::inspect::JsonWriter;

pub fn of_event(key: String, shard: u32, event: &StoredEvent<'_>, out: &mut Vec<u8>) -> Result<()> {
    let mut fields = place(key, shard, event.seq);
    append_event(&mut fields, event);
    write(&fields, out)
}

pub fn of_dead_letter(letter: &DeadLetter, out: &mut Vec<u8>) -> Result<()> {
    let seq = letter.seqs.start;
    let mut fields = match letter.shard {
        Some(shard) => place(letter.instance.key(shard, seq), shard, seq),
        None => {
            rawdoc! { "worker": letter.worker.as_deref().unwrap_or_default(), "seq": seq as i64 }
        }
    };
    match (letter.event(), letter.record()) {
        (Some(event), _) => append_event(&mut fields, &event),
        (None, Some(record)) if let Some(payload) = record.payload() => {
            append_bytes(&mut fields, cstr!("payload"), payload)
        }
        (None, Some(record)) => fields.append(cstr!("record"), record.document()),
        (None, None) => fields.append(cstr!("last_seq"), letter.seqs.end as i64 - 1),
    }
    fields.append(cstr!("reason"), letter.reason.as_str());
    if let Some(attempts) = letter.attempts {
        fields.append(cstr!("attempts"), i64::from(attempts));
    }
    fields.append(cstr!("set_aside_at"), time(letter.set_aside_at));
    if letter.is_resubmitted {
        fields.append(cstr!("is_resubmitted"), true);
    }
    write(&fields, out)
        .with_context(|| format!("the dead letter of record {seq} cannot be shown as JSON"))
}

fn place(key: String, shard: u32, seq: u64) -> RawDocumentBuf {
    rawdoc! { "key": key, "shard": i64::from(shard), "seq": seq as i64 }
}

fn append_event(fields: &mut RawDocumentBuf, event: &StoredEvent<'_>) {
    fields.append(cstr!("tenant"), event.tenant_id);
    fields.append(cstr!("time"), time(event.time));
    if let Some(key) = event.idempotency_key {
        fields.append(cstr!("idempotency_key"), key);
    }
    append_bytes(fields, cstr!("body"), event.body);
}

/// Appends UTF-8 as a string, and any other bytes as `$binary`.
fn append_bytes(fields: &mut RawDocumentBuf, key: &CStr, bytes: &[u8]) {
    let subtype = BinarySubtype::Generic;
    match str::from_utf8(bytes) {
        Ok(text) => fields.append(key, text),
        Err(_) => fields.append(key, RawBinaryRef { subtype, bytes }),
    }
}

/// Always with three decimals, so that times sort as text.
fn time(time: DateTime) -> String {
    match time.timestamp_millis() {
        0..=253_402_300_799_999 => {
            humantime::format_rfc3339_millis(time.to_system_time()).to_string()
        }
        _ => time.to_string(),
    }
}

fn write(fields: &RawDocumentBuf, out: &mut Vec<u8>) -> Result<()> {
    JsonWriter::new()
        .relaxed(true)
        .write(fields.as_bytes(), out)?;
    Ok(())
}
