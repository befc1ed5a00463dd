//! A file of documents or oplog entries: concatenated BSON in one Zstandard frame with a checksum.

use zstd::bulk::Compressor;
use zstd::zstd_safe;

use crate::format::document;

/// The fastest regular level, since a snapshot shares the CPU with the capture.
const COMPRESSION_LEVEL: i32 = 1;
/// No file is written with more, so a larger claim is damage.
const MAX_FILE_BYTES: u64 = 128 << 20;

pub(super) fn compress_documents(bytes: &[u8]) -> Vec<u8> {
    let mut compressor = Compressor::new(COMPRESSION_LEVEL).expect("the level is valid");
    compressor
        .include_checksum(true)
        .expect("the parameter is valid");
    compressor
        .compress(bytes)
        .expect("the output has the size of the bound")
}

/// The decompressed contents of a file, which are whole documents.
pub(super) struct Documents {
    bytes: Vec<u8>,
}

impl Documents {
    /// The error describes the damage.
    pub fn decompress(stored: &[u8], expected_count: u64) -> Result<Documents, String> {
        let len = zstd_safe::get_frame_content_size(stored).ok().flatten();
        let len = len
            .filter(|&len| len <= MAX_FILE_BYTES)
            .ok_or("its frame header is invalid")?;
        let bytes = zstd::bulk::decompress(stored, len as usize).map_err(|it| it.to_string())?;
        let documents = Documents { bytes };
        let (count, valid_len) = documents
            .iter()
            .fold((0, 0), |(count, len), it| (count + 1, len + it.len()));
        if count != expected_count || valid_len != documents.bytes.len() {
            return Err(format!(
                "it has {count} valid documents, and should have {expected_count}"
            ));
        }
        Ok(documents)
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || {
            let len = u32::from_le_bytes(*rest.first_chunk()?) as usize;
            rest.split_off(..len)
                .filter(|it| document::has_envelope(it))
        })
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn no_changed_byte_or_truncation_yields_other_documents() {
        let documents = [
            rawdoc! { "_id": 1 },
            rawdoc! {},
            rawdoc! { "text": "x".repeat(300) },
        ];
        let expected = documents.each_ref().map(|it| it.as_bytes());
        let stored = compress_documents(&expected.concat());
        assert!(
            Documents::decompress(&stored, 3)
                .unwrap()
                .iter()
                .eq(expected)
        );
        assert!(Documents::decompress(&stored, 2).is_err());
        for index in 0..stored.len() {
            assert!(
                Documents::decompress(&stored[..index], 3).is_err(),
                "{index}"
            );
            let mut damaged = stored.clone();
            damaged[index] ^= 0x41;
            if let Ok(found) = Documents::decompress(&damaged, 3) {
                assert!(found.iter().eq(expected), "{index}");
            }
        }
    }
}
