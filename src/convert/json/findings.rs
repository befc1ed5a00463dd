//! What printing a record can find wrong with it.

use std::fmt;

/// The most levels of documents and arrays, the record included, that go to or come from JSON.
/// MongoDB stops at 200.
pub const MAX_JSON_DEPTH: usize = 256;

/// Why a record cannot be printed as JSON.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JsonError {
    /// The bytes are not BSON.
    #[error("its BSON is malformed at byte {offset}: {reason}")]
    Malformed {
        /// Where in the record.
        offset: usize,
        /// What is wrong.
        reason: &'static str,
    },

    /// The record is nested past [`MAX_JSON_DEPTH`].
    #[error("it is nested more than {MAX_JSON_DEPTH} levels deep")]
    TooDeep,
}

/// A kind of thing that BSON holds and JSON does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JsonLoss {
    /// A key or string is not UTF-8.
    InvalidUtf8,
    /// A document has the same key twice.
    DuplicateKey,
    /// An array's keys are not 0, 1, 2 and so on.
    ArrayKeys,
    /// A document starts with a key, such as `$date`, that marks a type in Extended JSON.
    WrapperKey,
    /// A NaN has a sign or a payload, or a decimal is not in its standard encoding.
    NumberBits,
    /// A regular expression's options are not in alphabetical order.
    RegexOptions,
}

/// A field that was printed, but might not be read back the same.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JsonFlag {
    /// What is lost.
    pub loss: JsonLoss,
    /// The field's key, cut to 100 bytes.
    pub key: String,
}

impl JsonFlag {
    pub(super) fn new(loss: JsonLoss, key: &[u8]) -> JsonFlag {
        let key = String::from_utf8_lossy(&key[..key.len().min(100)]).into_owned();
        JsonFlag { loss, key }
    }
}

impl fmt::Display for JsonFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let finding = match self.loss {
            JsonLoss::InvalidUtf8 => "has invalid UTF-8, shown as \\ufffd for each bad byte",
            JsonLoss::DuplicateKey => {
                "is a duplicate key, shown each time; most JSON readers keep only one"
            }
            JsonLoss::ArrayKeys => "is an array key out of sequence, and is not shown",
            JsonLoss::WrapperKey => {
                "is an ordinary key, shown as it is; JSON readers will take it for a type"
            }
            JsonLoss::NumberBits => "is a number with unusual bits, shown by its value alone",
            JsonLoss::RegexOptions => "has unsorted regular expression options, shown sorted",
        };
        write!(f, "field {:?} {finding}", self.key)
    }
}
