//! A BSON document's envelope: its length and its terminator.

/// The size of `{}`: a length and a terminator.
pub(crate) const MIN_LEN: usize = 5;

/// The length that a document, or any frame body, states in its first four bytes.
#[inline]
pub(crate) fn stated_len(bytes: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.first_chunk()?) as usize)
}

/// Whether `bytes` are exactly one document by length and terminator. Looking inside would cost
/// more than the rest of a put.
#[inline]
pub(crate) fn has_envelope(bytes: &[u8]) -> bool {
    bytes.len() >= MIN_LEN && stated_len(bytes) == Some(bytes.len()) && bytes.ends_with(&[0])
}

/// The documents that lie back to back in `bytes`.
pub(crate) fn split(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..stated_len(bytes)?))
}

/// Says why [`has_envelope`] refused `bytes`.
#[cold]
pub(crate) fn describe_bad_envelope(bytes: &[u8]) -> String {
    let len = bytes.len();
    match stated_len(bytes).filter(|_| len >= MIN_LEN) {
        None => format!("it has {len} bytes, and the smallest document has {MIN_LEN}"),
        Some(stated) if stated != len => format!("it has {len} bytes but states {stated}"),
        Some(_) => "it does not end in a zero byte".into(),
    }
}
