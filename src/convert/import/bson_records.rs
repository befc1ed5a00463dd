//! BSON documents, back to back.

use super::error::ImportCause;
use super::input::Input;
use super::sink::Sink;
use crate::MAX_RECORD_BYTES;
use crate::format::document::{MIN_LEN, describe_bad_envelope, has_envelope, stated_len};

pub(super) fn copy(mut input: Input<'_>, sink: &mut impl Sink) -> Result<(), ImportCause> {
    while peek_record(&mut input, sink.next_number())?.is_some() {
        let mut rest = input.buffered();
        let batch: Vec<&[u8]> = std::iter::from_fn(|| split_record(&mut rest)).collect();
        sink.put(&batch)?;
        input.consume(input.buffered().len() - rest.len());
    }
    Ok(())
}

/// Takes the first record off `bytes`, if it is whole and sound.
fn split_record<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = stated_len(bytes).filter(|&len| len <= MAX_RECORD_BYTES)?;
    let record = bytes.get(..len).filter(|record| has_envelope(record))?;
    *bytes = &bytes[len..];
    Some(record)
}

/// Reads until a sound record is buffered, and returns its length, or `None` at the end.
pub(super) fn peek_record(
    input: &mut Input<'_>,
    number: u64,
) -> Result<Option<usize>, ImportCause> {
    let reason = match stated_len(input.peek(4)) {
        None => {
            input.check_ending(number)?;
            if input.buffered().is_empty() {
                return Ok(None);
            }
            "the input ends inside its length".into()
        }
        Some(len) if !(MIN_LEN..=MAX_RECORD_BYTES).contains(&len) => {
            format!(
                "it states a length of {len}, and records have {MIN_LEN} to {MAX_RECORD_BYTES} bytes"
            )
        }
        Some(len) => match input.peek(len).get(..len) {
            Some(record) if has_envelope(record) => return Ok(Some(len)),
            Some(record) => describe_bad_envelope(record),
            None => {
                input.check_ending(number)?;
                let present = input.buffered().len();
                format!("the input ends after {present} of its {len} bytes of BSON")
            }
        },
    };
    Err(input.bad_record(number, reason))
}
