//! What follows the key in an object such as `{"$oid": "…"}`. It borrows from the input.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, Visitor};
use serde_json::Value;

/// The most levels of objects, and the most keys in one, that any wrapper holds: `$dbPointer`'s.
const MAX_LEVELS: usize = 2;
const MAX_KEYS: usize = 2;

/// A key, which is copied only if it has escapes.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Key<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A plain [`Value`] would take any depth and size, and would drop a repeated key.
// With a tag of one byte, each move is a run of unaligned copies, which slows an import.
#[repr(u64)]
pub(super) enum Body<'de> {
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Text(Cow<'de, str>),
    Fields(Vec<(Cow<'de, str>, Body<'de>)>),
}

impl<'de> Body<'de> {
    /// Reads the value of `key`, which `map` has just given.
    pub fn read<A: MapAccess<'de>>(key: &str, map: &mut A) -> Result<Body<'de>, A::Error> {
        map.next_value_seed(Reader { key, level: 1 })
    }

    /// Its values, if it is an object with just these keys in this order.
    pub fn fields<const N: usize>(&self, keys: [&str; N]) -> Option<[&Body<'de>; N]> {
        let Body::Fields(fields) = self else {
            return None;
        };
        let has_keys = fields.iter().map(|(key, _)| key).eq(&keys);
        has_keys.then(|| std::array::from_fn(|index| &fields[index].1))
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Body::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn into_value(self) -> Value {
        match self {
            Body::Bool(value) => value.into(),
            Body::Signed(value) => value.into(),
            Body::Unsigned(value) => value.into(),
            Body::Text(text) => text.into(),
            Body::Fields(fields) => {
                let fields = fields.into_iter();
                fields.map(|(key, body)| (key, body.into_value())).collect()
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    key: &'a str,
    level: usize,
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Body<'de>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Body<'de>, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Body<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a value for `{}`", self.key)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Body<'de>, E> {
        Ok(Body::Bool(value))
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Body<'de>, E> {
        Ok(Body::Signed(value))
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Body<'de>, E> {
        Ok(Body::Unsigned(value))
    }

    fn visit_borrowed_str<E: Error>(self, text: &'de str) -> Result<Body<'de>, E> {
        Ok(Body::Text(text.into()))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Body<'de>, E> {
        Ok(Body::Text(text.to_owned().into()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Body<'de>, A::Error> {
        let (mut fields, level) = (Vec::with_capacity(MAX_KEYS), self.level + 1);
        while let Some(Key(key)) = map.next_key()? {
            let is_repeated = fields.iter().any(|(earlier, _)| *earlier == key);
            if self.level > MAX_LEVELS || fields.len() == MAX_KEYS || is_repeated {
                let reason = format!("invalid `{}`: it has an extra key, {key:?}", self.key);
                return Err(Error::custom(reason));
            }
            fields.push((key, map.next_value_seed(Reader { level, ..self })?));
        }
        Ok(Body::Fields(fields))
    }
}
