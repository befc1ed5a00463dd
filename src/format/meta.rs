//! The `meta` file: a checkpoint, and a floor under the cursor.

use super::consumer::{self, MAX_CONSUMERS, MAX_NAME_LEN};
use super::{CHECKSUM_LEN, Decoder, Flaw, MAX_RECORD_BYTES, NEWEST_VERSION, SpoolId, VERSION};
use super::{document, fields, seal, timestamp, unseal_up_to};

const MAGIC: [u8; 8] = *b"OPSPLMET";
/// The length of the file without its consumers' names and its copy of the last record.
pub(crate) const FIXED_LEN: usize = 68 + CHECKSUM_LEN;
pub(crate) const MAX_LEN: usize =
    FIXED_LEN + MAX_CONSUMERS * (1 + MAX_NAME_LEN) + 1 + MAX_RECORD_BYTES;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Meta {
    pub id: SpoolId,
    pub write_seq: u64,
    pub read_seq: u64,
    /// Segments with a lower number are finished with, even if a crash brings them back.
    pub first_segment: u64,
    /// Segments with a lower number are as compressed as they can be. It only saves work.
    pub first_plain: u64,
    /// In rising order. The file of each exists, though it may say that its consumer is removed.
    pub consumers: Vec<String>,
    pub last_write_data: Option<Vec<u8>>,
}

impl Meta {
    pub fn new(id: SpoolId) -> Meta {
        Meta {
            id,
            write_seq: 0,
            read_seq: 1,
            first_segment: 1,
            first_plain: 1,
            consumers: Vec::new(),
            last_write_data: None,
        }
    }

    /// A release that knows no consumers would advance past their records, so it must refuse.
    pub fn version(&self) -> u32 {
        if self.consumers.is_empty() {
            VERSION
        } else {
            NEWEST_VERSION
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let data = self.last_write_data.as_deref().unwrap_or_default();
        let ts = fields::ts(data).map_or(0, timestamp::ts_to_bits);
        let names = encode_names(&self.consumers);
        let mut bytes = vec![0; FIXED_LEN + names.len() + data.len()];
        seal(
            &mut bytes,
            &[
                &MAGIC,
                &self.version().to_le_bytes(),
                &self.id.0,
                &self.write_seq.to_le_bytes(),
                &self.read_seq.to_le_bytes(),
                &self.first_segment.to_le_bytes(),
                &self.first_plain.to_le_bytes(),
                &ts.to_le_bytes(),
                &names,
                data,
            ],
        );
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Meta, Flaw> {
        let (version, mut fields) = unseal_up_to(bytes, MAGIC, NEWEST_VERSION)?;
        let id = SpoolId(fields.array()?);
        let (write_seq, read_seq) = (fields.number(0)?, fields.number(1)?);
        let (first_segment, first_plain) = (fields.number(1)?, fields.number(1)?);
        // The timestamp is stored for readers that have no BSON parser; the record is its source.
        let _ts = fields.u64()?;
        let consumers = match version {
            VERSION => Vec::new(),
            _ => decode_names(&mut fields)?,
        };
        let data = Some(fields.0).filter(|data| !data.is_empty());
        if read_seq > write_seq + 1 || !data.is_none_or(document::has_envelope) {
            return Err(Flaw::Contents);
        }
        Ok(Meta {
            id,
            write_seq,
            read_seq,
            first_segment,
            first_plain,
            consumers,
            last_write_data: data.map(<[u8]>::to_vec),
        })
    }
}

/// What these consumers add to the file's length.
pub(crate) fn names_len(names: &[String]) -> usize {
    encode_names(names).len()
}

fn encode_names(names: &[String]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for name in names {
        bytes.push(name.len() as u8);
        bytes.extend_from_slice(name.as_bytes());
    }
    if !names.is_empty() {
        bytes.push(0);
    }
    bytes
}

fn decode_names(fields: &mut Decoder<'_>) -> Result<Vec<String>, Flaw> {
    let mut names: Vec<String> = Vec::new();
    while let [len @ 1..=u8::MAX] = fields.array()? {
        let bytes = fields.0.split_off(..len.into()).ok_or(Flaw::Short)?;
        let name = str::from_utf8(bytes).map_err(|_| Flaw::Contents)?;
        let rises = names.last().is_none_or(|last| last.as_str() < name);
        if !consumer::is_valid_name(name) || !rises || names.len() == MAX_CONSUMERS {
            return Err(Flaw::Contents);
        }
        names.push(name.into());
    }
    Ok(names)
}
