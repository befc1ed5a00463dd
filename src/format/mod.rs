//! The bytes on disk, as `format-spec.md` defines them. No I/O happens here.

pub(crate) mod attempts;
pub(crate) mod block;
pub(crate) mod builder;
pub(crate) mod checkpoint;
pub(crate) mod consumer;
pub(crate) mod cursor;
pub(crate) mod document;
pub(crate) mod fields;
pub(crate) mod frame;
pub(crate) mod manifest;
pub(crate) mod meta;
pub(crate) mod payload;
pub(crate) mod segment;
pub(crate) mod seq_set;
pub(crate) mod shard_state;
#[cfg(test)]
mod tests;
pub(crate) mod timestamp;
pub(crate) mod value;

/// The version that every file states, but for a `meta` that lists consumers.
pub(crate) const VERSION: u32 = 1;

/// The newest version of the format, which this release reads together with all earlier ones. A
/// spool has version 2 only while it has named consumers.
pub const NEWEST_VERSION: u32 = 2;

/// The largest record, in bytes. MongoDB's largest oplog entry is about a quarter of this.
pub const MAX_RECORD_BYTES: usize = 64 << 20;

/// Sequence and segment numbers stay below this, so that arithmetic on stored ones cannot overflow.
const NUMBER_LIMIT: u64 = 1 << 63;

const CHECKSUM_LEN: usize = 4;

/// Random bytes, chosen at creation, that tie a spool's files to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SpoolId(pub [u8; 16]);

/// Why some bytes are not what they should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Flaw {
    #[error("the file ends too soon")]
    Short,
    #[error("the magic number is wrong")]
    Magic,
    #[error("its format version is {0}")]
    Version(u32),
    #[error("the checksum does not match")]
    Checksum,
    #[error("no record starts here")]
    NoFrame,
    #[error("the length is impossible")]
    Length,
    #[error("the record is out of sequence")]
    Sequence,
    #[error("the contents are impossible")]
    Contents,
    #[error("it belongs to another spool, or has been renamed")]
    Misplaced,
}

/// Reads fixed-size fields off the front of a slice.
struct Decoder<'a>(&'a [u8]);

impl Decoder<'_> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Flaw> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Flaw::Short)?;
        self.0 = rest;
        Ok(*field)
    }

    fn u32(&mut self) -> Result<u32, Flaw> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Flaw> {
        self.array().map(u64::from_le_bytes)
    }

    /// A sequence or segment number of at least `min`.
    fn number(&mut self, min: u64) -> Result<u64, Flaw> {
        let number = self.u64()?;
        let valid = (min..NUMBER_LIMIT).contains(&number);
        valid.then_some(number).ok_or(Flaw::Contents)
    }
}

/// Writes `fields` into `out`, which they must fill but for the checksum that follows them.
#[inline(always)]
fn seal(out: &mut [u8], fields: &[&[u8]]) {
    let mut len = 0;
    for field in fields {
        out[len..][..field.len()].copy_from_slice(field);
        len += field.len();
    }
    let checksum = crc32fast::hash(&out[..len]);
    out[len..].copy_from_slice(&checksum.to_le_bytes());
}

/// The fields of a structure that ends in its checksum.
fn unseal(bytes: &[u8]) -> Result<Decoder<'_>, Flaw> {
    let (fields, checksum) = bytes.split_last_chunk().ok_or(Flaw::Short)?;
    let intact = crc32fast::hash(fields) == u32::from_le_bytes(*checksum);
    intact.then_some(Decoder(fields)).ok_or(Flaw::Checksum)
}

/// The fields after the magic number and version. The version is judged before the checksum,
/// because another version may keep its checksum elsewhere.
fn unseal_versioned(bytes: &[u8], magic: [u8; 8]) -> Result<Decoder<'_>, Flaw> {
    Ok(unseal_up_to(bytes, magic, VERSION)?.1)
}

/// The same for a structure that has several versions, with the one that it states.
fn unseal_up_to(bytes: &[u8], magic: [u8; 8], newest: u32) -> Result<(u32, Decoder<'_>), Flaw> {
    let mut prefix = Decoder(bytes);
    if prefix.array()? != magic {
        return Err(Flaw::Magic);
    }
    let version = prefix.u32()?;
    if !(VERSION..=newest).contains(&version) {
        return Err(Flaw::Version(version));
    }
    let mut fields = unseal(bytes)?;
    fields.array::<12>()?;
    Ok((version, fields))
}
