//! A file of any size that is one BSON document, followed by its CRC.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::disk::Dir;

/// Replaces the file `name` atomically and durably.
pub(crate) fn store_checked(dir: &Dir, name: &str, value: &impl Serialize) -> Result<()> {
    stage_file(dir, name, &encode_checked(value))?;
    dir.sync()
}

/// Writes a file that the next [`store_checked`] in `dir` makes durable.
pub(crate) fn stage_file(dir: &Dir, name: &str, bytes: &[u8]) -> Result<()> {
    dir.replace(name, bytes)
}

/// Creates a directory durably, unless it exists.
#[cfg(any(feature = "mongodb", test))]
pub(crate) fn create_directory(
    disk: std::sync::Arc<dyn crate::disk::Disk>,
    path: &std::path::Path,
) -> Result<Dir> {
    let dir = Dir::create_on(disk, path)?;
    dir.sync_ancestors().map(|()| dir)
}

pub(crate) fn encode_checked(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = bson::serialize_to_vec(value).expect("its integers are below 2^63");
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// Returns `None` if `bytes` are damaged.
pub(crate) fn decode_checked<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (document, checksum) = bytes.split_last_chunk()?;
    if crc32fast::hash(document).to_le_bytes() != *checksum {
        return None;
    }
    bson::deserialize_from_slice(document).ok()
}
