//! The wrappers that nearly all of an oplog consists of, in their canonical spelling. The `bson`
//! crate takes several allocations for each, so it is left with the rest, and with every error.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bson::Decimal128;
use bson::spec::ElementType;

use super::body::Body;

/// The subtype whose bytes start with a second length.
const OLD_BINARY: u8 = 2;

/// Appends the value that `{key: body}` stands for and gives its type, or leaves `out` as it was.
pub(super) fn append(key: &str, body: &Body<'_>, out: &mut Vec<u8>) -> Option<ElementType> {
    let mut put = |kind, bytes: &[u8]| {
        out.extend_from_slice(bytes);
        Some(kind)
    };
    match key {
        "$numberInt" => put(ElementType::Int32, &number::<i32>(body)?.to_le_bytes()),
        "$numberLong" => put(ElementType::Int64, &number::<i64>(body)?.to_le_bytes()),
        "$numberDouble" => {
            let value = number::<f64>(body).filter(|value| value.is_finite())?;
            put(ElementType::Double, &value.to_le_bytes())
        }
        "$numberDecimal" => {
            number::<f64>(body)?;
            put(
                ElementType::Decimal128,
                &number::<Decimal128>(body)?.bytes(),
            )
        }
        "$oid" => put(ElementType::ObjectId, &from_hex::<12>(body)?),
        "$date" => {
            let [millis] = body.fields(["$numberLong"])?;
            put(ElementType::DateTime, &number::<i64>(millis)?.to_le_bytes())
        }
        "$timestamp" => {
            let [&Body::Unsigned(time), &Body::Unsigned(increment)] = body.fields(["t", "i"])?
            else {
                return None;
            };
            let halves = [u32::try_from(increment).ok()?, u32::try_from(time).ok()?];
            put(
                ElementType::Timestamp,
                halves.map(u32::to_le_bytes).as_flattened(),
            )
        }
        "$binary" => append_binary(body, out),
        _ => None,
    }
}

fn append_binary(body: &Body<'_>, out: &mut Vec<u8>) -> Option<ElementType> {
    let [data, subtype] = body.fields(["base64", "subType"])?;
    let (data, [subtype], start) = (data.text()?, from_hex(subtype)?, out.len());
    out.extend([0, 0, 0, 0, subtype]);
    if subtype == OLD_BINARY || BASE64_STANDARD.decode_vec(data, out).is_err() {
        out.truncate(start);
        return None;
    }
    let len = (out.len() - start - 5) as u32;
    out[start..start + 4].copy_from_slice(&len.to_le_bytes());
    Some(ElementType::Binary)
}

fn number<T: std::str::FromStr>(body: &Body<'_>) -> Option<T> {
    body.text()?.parse().ok()
}

fn from_hex<const N: usize>(body: &Body<'_>) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    hex::decode_to_slice(body.text()?, &mut bytes).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::super::wrapper;
    use super::*;

    #[test]
    fn whatever_it_takes_the_bson_crate_encodes_alike() {
        let texts = [
            "",
            "0",
            "-0",
            "+1",
            " 1",
            "1.5",
            "1e3",
            "1e999",
            "-2147483649",
            "9223372036854775808",
            "NaN",
            "Infinity",
            "-inf",
            "00",
            "02",
            "4",
            "fF",
            "QQ==",
            "QQ",
            "QR==",
            "69a38208303E61cdc302289f",
        ];
        let text = |index: usize| Body::Text(texts[index].into());
        let number = |index: usize| Body::Unsigned((1 << (index * 2)) - 1);
        let object = |fields: Vec<(&'static str, _)>| {
            Body::Fields(Vec::from_iter(
                fields.into_iter().map(|(key, body)| (key.into(), body)),
            ))
        };
        let mut cases = Vec::new();
        for a in 0..texts.len() {
            let keys = [
                "$numberInt",
                "$numberLong",
                "$numberDouble",
                "$numberDecimal",
                "$oid",
            ];
            cases.extend(keys.map(|key| (key, text(a))));
            cases.push(("$date", object(vec![("$numberLong", text(a))])));
            for b in 0..texts.len() {
                cases.push((
                    "$binary",
                    object(vec![("base64", text(a)), ("subType", text(b))]),
                ));
                cases.push((
                    "$timestamp",
                    object(vec![("t", number(a)), ("i", number(b))]),
                ));
            }
        }
        let mut kinds = Vec::new();
        for (key, body) in cases {
            let (mut out, mut expected) = (vec![7], vec![7]);
            let (kind, value) = (append(key, &body, &mut out), body.into_value());
            if let Some(kind) = kind {
                let converted =
                    wrapper::append::<serde_json::Error>(key, value.clone(), &mut expected);
                assert_eq!(converted.unwrap(), kind);
                kinds.push(kind as u8);
            }
            assert_eq!(out, expected, "{key}: {value}");
        }
        kinds.sort_unstable();
        kinds.dedup();
        assert_eq!(kinds.len(), 8);
    }
}
