//! The stream of chunks that framed Snappy and S2 share.
//!
//! The `minlz` crate decodes the blocks. Its own reader is not used, because it takes a torn chunk
//! header for the end of the stream, and recurses for each chunk that it skips.

use std::io::{self, Cursor, Read};

use crate::convert::import::input::Input;

/// S2's limit. Snappy's is 64 KiB.
const MAX_BLOCK_BYTES: usize = 4 << 20;

const COMPRESSED: u8 = 0x00;
const UNCOMPRESSED: u8 = 0x01;
const STREAM_NAME: u8 = 0xff;

pub(super) fn is_name(bytes: &[u8]) -> bool {
    matches!(bytes, b"sNaPpY" | b"S2sTwO")
}

pub(super) struct Decoder<'a> {
    input: Input<'a>,
    block: Cursor<Vec<u8>>,
}

impl<'a> Decoder<'a> {
    pub fn new(input: Input<'a>) -> Decoder<'a> {
        let block = Cursor::default();
        Decoder { input, block }
    }

    /// The data in the next chunk, which may be none.
    fn read_chunk(&mut self) -> io::Result<Vec<u8>> {
        let mut header = [0; 4];
        self.input.read_exact(&mut header)?;
        // A kind, then a length in three bytes.
        let (kind, len) = (header[0], u32::from_le_bytes(header) >> 8);
        let mut body = vec![0; len as usize];
        self.input.read_exact(&mut body)?;
        match kind {
            COMPRESSED | UNCOMPRESSED => decode(kind, &body),
            STREAM_NAME if is_name(&body) => Ok(Vec::new()),
            // Padding, an index, and the kinds that a reader may skip.
            0x80..=0xfe => Ok(Vec::new()),
            _ => Err(damaged("is of an unknown kind")),
        }
    }
}

fn decode(kind: u8, body: &[u8]) -> io::Result<Vec<u8>> {
    let Some((checksum, data)) = body.split_first_chunk() else {
        return Err(damaged("is too short"));
    };
    let block = if kind == COMPRESSED {
        let (len, _) = minlz::decode_len(data).map_err(|_| damaged("is malformed"))?;
        if len > MAX_BLOCK_BYTES {
            return Err(damaged("is too large"));
        }
        let mut block = vec![0; len];
        minlz::decode_into(&mut block, data).map_err(|_| damaged("is malformed"))?;
        block
    } else {
        data.to_vec()
    };
    if minlz::crc::crc(&block) != u32::from_le_bytes(*checksum) {
        return Err(damaged("fails its checksum"));
    }
    Ok(block)
}

fn damaged(problem: &str) -> io::Error {
    io::Error::other(format!("a Snappy or S2 chunk {problem}"))
}

impl Read for Decoder<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.block.read(out)?;
            if len > 0 || out.is_empty() || self.input.is_at_end()? {
                return Ok(len);
            }
            self.block = Cursor::new(self.read_chunk()?);
        }
    }
}
