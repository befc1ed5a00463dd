//! Objects such as `{"$oid": "…"}`, which stand for one BSON value.

use bson::spec::ElementType;
use bson::{Bson, RawBson, RawDocumentBuf, cstr};
use serde::de::{Error, IgnoredAny, MapAccess};
use serde_json::{Map, Value};

use super::body::Body;
use super::{canonical, v1};
use crate::oplog::timestamp::put_colon_in_zone;

pub(super) struct Wrapped {
    pub kind: ElementType,
    /// Whether it was v1's `$binary` with `$type`.
    pub is_v1: bool,
}

/// Reads the rest of the object whose first key was `key`, and appends its value to `out`.
pub(super) fn read<'de, A: MapAccess<'de>>(
    key: &str,
    mut map: A,
    out: &mut Vec<u8>,
) -> Result<Wrapped, A::Error> {
    let body = Body::read(key, &mut map)?;
    let mut v1_body = None;
    if let ("$binary", Some(data)) = (key, body.text()) {
        if map.next_key::<String>()?.as_deref() != Some("$type") {
            return Err(Error::custom(
                "a `$binary` that is a string needs a `$type`",
            ));
        }
        v1_body = Some(v1::binary(data, &map.next_value::<String>()?));
    }
    if map.next_key::<IgnoredAny>()?.is_some() {
        return Err(Error::custom(format!(
            "`{key}` must be its object's only key in Extended JSON v2"
        )));
    }
    let is_v1 = v1_body.is_some();
    let kind = match canonical::append(key, &body, out) {
        Some(kind) => kind,
        None => append(key, v1_body.unwrap_or_else(|| body.into_value()), out)?,
    };
    Ok(Wrapped { kind, is_v1 })
}

/// Appends the value that `{key: body}` stands for in Extended JSON v2, and gives its type.
pub(super) fn append<E: Error>(
    key: &str,
    mut body: Value,
    out: &mut Vec<u8>,
) -> Result<ElementType, E> {
    match (key, &mut body) {
        // The `bson` crate would make a number of text such as "" and "-+1".
        ("$numberDecimal", Value::String(text)) if text.parse::<f64>().is_err() => {
            return Err(Error::custom(format!(
                "invalid `{key}`: {text:?} is not a number"
            )));
        }
        ("$date", Value::String(text)) => put_colon_in_zone(text),
        _ => {}
    }
    let value = Bson::try_from(Map::from_iter([(key.into(), body)]))
        .and_then(RawBson::try_from)
        .map_err(|error| {
            let reason = error.message.unwrap_or_else(|| error.kind.to_string());
            Error::custom(format!("invalid `{key}`: {reason}"))
        })?;
    // The crate encodes only whole documents. A length, a type and an empty key come before the
    // value, and a terminator after.
    let (kind, mut holder) = (value.element_type(), RawDocumentBuf::new());
    holder.append(cstr!(""), value);
    let bytes = holder.as_bytes();
    out.extend(&bytes[6..bytes.len() - 1]);
    Ok(kind)
}
