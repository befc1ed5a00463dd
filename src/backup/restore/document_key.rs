//! The sort key of a document. It does no I/O.
//!
//! An update can change an `_id` to an equal value of another numeric type, and a user's `applyOps`
//! can name one so. Such values therefore share a key.

use bson::spec::ElementType;

use super::history::CollectionId;
use crate::format::fields::{Field, Fields};
use crate::oplog::document_id::DocumentId;

const DECIMAL_EXPONENT_BIAS: i32 = 6176;

/// Replaces `key` with the prefix that all records of one document share. No key begins with another.
pub(super) fn encode_document_key(collection: CollectionId, id: DocumentId<'_>, key: &mut Vec<u8>) {
    key.clear();
    key.extend(collection.to_be_bytes());
    encode_value(id.to_field(b""), key);
}

/// Whether two documents have the same key.
pub(super) fn is_same_id(one: &[u8], other: &[u8]) -> bool {
    let ids = [one, other].map(DocumentId::find);
    let encode = |id| {
        let mut key = Vec::new();
        encode_document_key(0, id, &mut key);
        key
    };
    ids[0] == ids[1] || ids[0].map(encode) == ids[1].map(encode)
}

/// The server limits the nesting of a stored document.
fn encode_value(field: Field<'_>, key: &mut Vec<u8>) {
    if let Some(integer) = to_integer(field) {
        // This form sorts as the `_id` index does.
        key.push(ElementType::Int64 as u8);
        key.extend((integer ^ i64::MIN).to_be_bytes());
        return;
    }
    key.push(field.kind as u8);
    if let Some((coefficient, exponent)) = to_reduced_decimal(field) {
        key.push(0);
        key.extend(coefficient.to_be_bytes());
        key.extend(exponent.to_be_bytes());
    } else if matches!(
        field.kind,
        ElementType::EmbeddedDocument | ElementType::Array
    ) {
        for inner in Fields::of(field.value) {
            encode_value(inner, key);
            key.extend(inner.key);
            key.push(0);
        }
        key.push(0);
    } else {
        key.push(1);
        key.extend(field.value);
    }
}

fn to_integer(field: Field<'_>) -> Option<i64> {
    match field.kind {
        ElementType::Int32 => field.int32().map(i64::from),
        ElementType::Int64 => field.int64(),
        ElementType::Double => {
            let number = f64::from_le_bytes(*field.value.first_chunk()?);
            let is_in_range = (i64::MIN as f64..i64::MAX as f64).contains(&number);
            (is_in_range && number.fract() == 0.0).then_some(number as i64)
        }
        _ => {
            let (coefficient, exponent) = to_reduced_decimal(field)?;
            let scale = 10i128.checked_pow(exponent.try_into().ok()?)?;
            coefficient.checked_mul(scale)?.try_into().ok()
        }
    }
}

/// A finite decimal's signed coefficient without trailing zeros, and its exponent.
fn to_reduced_decimal(field: Field<'_>) -> Option<(i128, i32)> {
    let bits = u128::from_le_bytes(*field.value.first_chunk()?);
    if field.kind != ElementType::Decimal128 || (bits >> 125) & 3 == 3 {
        return None;
    }
    let mut coefficient = (bits & ((1 << 113) - 1)).cast_signed();
    let mut exponent = ((bits >> 113) & 0x3fff) as i32 - DECIMAL_EXPONENT_BIAS;
    if coefficient == 0 {
        return Some((0, 0));
    }
    while coefficient % 10 == 0 {
        (coefficient, exponent) = (coefficient / 10, exponent + 1);
    }
    Some((
        if bits >> 127 == 1 {
            -coefficient
        } else {
            coefficient
        },
        exponent,
    ))
}

#[cfg(test)]
mod tests {
    use bson::{Bson, bson, doc};

    use super::*;

    #[test]
    fn exactly_the_equal_values_share_a_key() {
        let decimal = |text: &str| Bson::Decimal128(text.parse().unwrap());
        let groups = [
            vec![bson!(0), bson!(-0.0), decimal("-0E+5")],
            vec![
                bson!(100),
                bson!(100i64),
                bson!(100.0),
                decimal("1E+2"),
                decimal("100.00"),
            ],
            vec![bson!(-100), decimal("-100.0")],
            vec![bson!(i64::MAX)],
            vec![bson!(9_223_372_036_854_775_808.0)],
            vec![bson!(0.1)],
            vec![decimal("0.1"), decimal("0.100")],
            vec![decimal("1E+40"), decimal("10E+39")],
            vec![decimal("NaN")],
            vec![bson!("a")],
            vec![bson!("ab")],
            vec![bson!({})],
            vec![bson!({ "": {} })],
            vec![bson!({ "n": [1] }), bson!({ "n": [1.0] })],
            vec![bson!({ "n": 1 }), bson!({ "n": 1i64 })],
            vec![bson!({ "m": 1 })],
            vec![bson!({ "n": 1, "m": 1 })],
        ];
        let mut keys = Vec::new();
        for (group, values) in groups.iter().enumerate() {
            for value in values {
                let (document, mut key) = (doc! { "_id": value }.to_vec().unwrap(), Vec::new());
                encode_document_key(7, DocumentId::find(&document).unwrap(), &mut key);
                keys.push((group, value, key));
            }
        }
        for (group, value, key) in &keys {
            for (other_group, other, other_key) in &keys {
                assert_eq!(
                    key.starts_with(other_key),
                    group == other_group,
                    "{value} and {other}"
                );
            }
        }
    }
}
