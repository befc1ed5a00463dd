//! Keys that mean trouble in JSON.

/// Up to this many keys, comparing them in pairs beats sorting them.
const FEW: usize = 32;

/// Whether an object that starts with `key` stands for a BSON value other than a document.
#[inline]
pub(in crate::convert) fn opens_wrapper(key: &[u8]) -> bool {
    let Some(name) = key.strip_prefix(b"$") else {
        return false;
    };
    matches!(
        name,
        b"binary"
            | b"code"
            | b"date"
            | b"dbPointer"
            | b"maxKey"
            | b"minKey"
            | b"numberDecimal"
            | b"numberDouble"
            | b"numberInt"
            | b"numberLong"
            | b"oid"
            | b"regularExpression"
            | b"scope"
            | b"symbol"
            | b"timestamp"
            | b"undefined"
            | b"uuid"
    )
}

/// A key that occurs twice. It may reorder `keys`.
#[inline]
pub(super) fn find_duplicate<'a>(keys: &mut [&'a [u8]]) -> Option<&'a [u8]> {
    if keys.len() > FEW {
        keys.sort_unstable();
        let pair = keys.windows(2).find(|pair| pair[0] == pair[1])?;
        return Some(pair[0]);
    }
    // One bit for each key seen spares most of the comparisons.
    let mut seen = 0u64;
    for (index, key) in keys.iter().enumerate() {
        let byte = |byte: Option<&u8>| usize::from(*byte.unwrap_or(&0));
        let bit = 1 << ((key.len() * 11 + byte(key.first()) * 5 + byte(key.last())) % 64);
        if seen & bit != 0 && keys[..index].contains(key) {
            return Some(key);
        }
        seen |= bit;
    }
    None
}
