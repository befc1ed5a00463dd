//! Walking a BSON document's fields without interpreting them.
//!
//! The `bson` crate validates each key and value that it passes, which costs more than a whole
//! put, and stops at text that is not UTF-8, which real oplogs contain.

use bson::Timestamp;
use bson::spec::ElementType;

use super::document::{self, stated_len};
use super::timestamp::ts_from_bits;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Field<'a> {
    pub kind: ElementType,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

impl<'a> Field<'a> {
    #[inline]
    fn bits(&self, kind: ElementType) -> Option<u64> {
        let bytes = self.value.first_chunk().filter(|_| self.kind == kind)?;
        Some(u64::from_le_bytes(*bytes))
    }

    #[inline]
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.bits(ElementType::Timestamp).map(ts_from_bits)
    }

    #[inline]
    pub fn int32(&self) -> Option<i32> {
        let bytes = self
            .value
            .first_chunk()
            .filter(|_| self.kind == ElementType::Int32)?;
        Some(i32::from_le_bytes(*bytes))
    }

    #[inline]
    pub fn int64(&self) -> Option<i64> {
        self.bits(ElementType::Int64).map(u64::cast_signed)
    }

    #[inline]
    pub fn uuid(&self) -> Option<bson::Uuid> {
        match (self.kind, self.value) {
            (ElementType::Binary, [16, 0, 0, 0, 4, bytes @ ..]) => {
                Some(bson::Uuid::from_bytes(bytes.try_into().ok()?))
            }
            _ => None,
        }
    }

    /// A string's bytes, without its length and terminator.
    #[inline]
    pub fn text(&self) -> Option<&'a [u8]> {
        let text = self
            .value
            .get(4..)
            .filter(|_| self.kind == ElementType::String)?;
        text.strip_suffix(&[0])
    }

    #[inline]
    pub fn document(&self) -> Option<&'a [u8]> {
        (self.kind == ElementType::EmbeddedDocument).then_some(self.value)
    }
}

/// The fields of a document, in order. It ends early at a malformed one.
#[derive(Clone)]
pub(crate) struct Fields<'a> {
    rest: &'a [u8],
}

impl<'a> Fields<'a> {
    #[inline]
    pub fn of(document: &'a [u8]) -> Fields<'a> {
        Fields {
            rest: document.get(4..).unwrap_or_default(),
        }
    }

    #[inline]
    pub fn get(mut self, key: &[u8]) -> Option<Field<'a>> {
        self.find(|field| field.key == key)
    }

    /// What is not yet walked. At the end of a sound document, that is its terminator alone.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Field<'a>;

    #[inline]
    fn next(&mut self) -> Option<Field<'a>> {
        let (&kind, rest) = self.rest.split_first()?;
        let kind = ElementType::from(kind)?;
        let (key, rest) = split_c_string(rest)?;
        let (value, rest) = rest.split_at_checked(value_len(kind, rest)?)?;
        // A value cannot take the document's terminator.
        self.rest = Some(rest).filter(|rest| !rest.is_empty())?;
        Some(Field { kind, key, value })
    }
}

/// Keys are short, so a plain loop beats a vectorised search.
#[inline]
pub(crate) fn split_c_string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let len = bytes.iter().position(|&byte| byte == 0)?;
    Some((&bytes[..len], &bytes[len + 1..]))
}

#[inline]
fn value_len(kind: ElementType, bytes: &[u8]) -> Option<usize> {
    use ElementType as Type;
    match kind {
        Type::Null | Type::Undefined | Type::MinKey | Type::MaxKey => Some(0),
        Type::Boolean => Some(1),
        Type::Int32 => Some(4),
        Type::Double | Type::Int64 | Type::DateTime | Type::Timestamp => Some(8),
        Type::ObjectId => Some(12),
        Type::Decimal128 => Some(16),
        Type::EmbeddedDocument | Type::Array | Type::JavaScriptCodeWithScope => stated_len(bytes),
        Type::String | Type::Symbol | Type::JavaScriptCode => stated_len(bytes)?.checked_add(4),
        Type::Binary => stated_len(bytes)?.checked_add(5),
        Type::DbPointer => stated_len(bytes)?.checked_add(16),
        Type::RegularExpression => {
            let (_pattern, rest) = split_c_string(bytes)?;
            Some(bytes.len() - split_c_string(rest)?.1.len())
        }
    }
}

/// The top-level `ts`, if there is one and it is a timestamp.
pub(crate) fn ts(bytes: &[u8]) -> Option<Timestamp> {
    Fields::of(bytes).get(b"ts")?.timestamp()
}

/// Whether a document has more than `levels` levels, counting itself.
pub(crate) fn nests_deeper_than(document: &[u8], levels: usize) -> bool {
    // A level takes a type, a key's terminator and an empty document.
    const MIN_LEVEL_LEN: usize = 2 + document::MIN_LEN;
    let is_too_deep = |field: Field<'_>| {
        let inner = match field.kind {
            ElementType::EmbeddedDocument | ElementType::Array => Some(field.value),
            ElementType::JavaScriptCodeWithScope => {
                let code = field.value.get(4..).unwrap_or_default();
                value_len(ElementType::String, code).and_then(|len| code.get(len..))
            }
            _ => None,
        };
        inner.is_some_and(|inner| nests_deeper_than(inner, levels - 1))
    };
    levels == 0
        || (document.len() > levels * MIN_LEVEL_LEN && Fields::of(document).any(is_too_deep))
}
