//! The forms of Extended JSON v1 that v2 spells differently. `mongoexport` wrote them before 4.2.

use serde_json::{Value, json};

use crate::format::fields::Fields;

/// What a record shows of v1.
#[derive(Clone, Copy, Default)]
pub(super) struct Forms {
    /// `{"$binary": "…", "$type": "…"}`, which proves that the input is v1.
    pub binary: bool,
    /// `{"$regex": "…", "$options": "…"}`. In v2 that is a document, such as part of a validator.
    pub regex: bool,
}

/// The body of v2's `$binary`.
pub(super) fn binary(base64: &str, subtype: &str) -> Value {
    json!({ "base64": base64, "subType": format!("{subtype:0>2}") })
}

/// The body of v2's `$regularExpression`.
pub(super) fn regex(pattern: &str, options: &str) -> Value {
    json!({ "pattern": pattern, "options": options })
}

/// The values of `keys`, if `document` has those two strings in either order, and nothing else.
pub(super) fn string_pair<'a>(document: &'a [u8], keys: [&str; 2]) -> Option<[&'a str; 2]> {
    let text = |key: &str| str::from_utf8(Fields::of(document).get(key.as_bytes())?.text()?).ok();
    let values = [text(keys[0])?, text(keys[1])?];
    (Fields::of(document).count() == 2).then_some(values)
}
