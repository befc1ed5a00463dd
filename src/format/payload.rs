//! Any bytes as a BSON document: `{"$bytes": <binary>}`.

use super::document::stated_len;

pub(crate) const KEY: &str = "$bytes";
/// The field's type and its key.
pub(crate) const FIELD_START: &[u8] = b"\x05$bytes\0";
/// The two lengths, the subtype and the terminator come on top of that.
pub(crate) const OVERHEAD: usize = FIELD_START.len() + 10;

/// Appends the document for `payload`, whose size has been checked.
#[inline]
pub(crate) fn wrap(payload: &[u8], mut append: impl FnMut(&[u8])) {
    append(&((payload.len() + OVERHEAD) as u32).to_le_bytes());
    append(FIELD_START);
    append(&(payload.len() as u32).to_le_bytes());
    append(&[0]);
    append(payload);
    append(&[0]);
}

/// The bytes, if `document` is exactly such a wrapper.
#[inline]
pub(crate) fn unwrap(document: &[u8]) -> Option<&[u8]> {
    let value = document.get(4..)?.strip_prefix(FIELD_START)?;
    match value.get(4..)? {
        [0, payload @ .., 0] if Some(payload.len()) == stated_len(value) => Some(payload),
        _ => None,
    }
}
