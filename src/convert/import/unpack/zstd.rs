//! Zstandard frames, one after another.

use std::io::{self, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::convert::import::input::Input;

/// What the `zstd` command reads without being told to use more memory.
const MAX_WINDOW_BYTES: u64 = 128 << 20;

pub(super) struct Decoder<'a> {
    input: Input<'a>,
    frame: FrameDecoder,
    is_in_frame: bool,
}

impl<'a> Decoder<'a> {
    pub fn new(input: Input<'a>) -> Decoder<'a> {
        let mut frame = FrameDecoder::new();
        frame.set_max_window_size(MAX_WINDOW_BYTES);
        Decoder {
            input,
            frame,
            is_in_frame: false,
        }
    }

    fn begin_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.input) {
            Ok(()) => self.is_in_frame = true,
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => self.input.skip(length.into())?,
            Err(error) => return Err(io::Error::other(error)),
        }
        Ok(())
    }

    /// `FrameDecoder` works out the checksum, and leaves comparing it to its caller.
    fn end_frame(&mut self) -> io::Result<()> {
        let stored = self.frame.get_checksum_from_data();
        if stored.is_some() && stored != self.frame.get_calculated_checksum() {
            return Err(io::Error::other("a zstd frame fails its checksum"));
        }
        self.is_in_frame = false;
        Ok(())
    }
}

impl Read for Decoder<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            if !self.is_in_frame {
                if self.input.is_at_end()? {
                    return Ok(0);
                }
                self.begin_frame()?;
            } else if self.frame.can_collect() > 0 {
                return self.frame.read(out);
            } else if self.frame.is_finished() {
                self.end_frame()?;
            } else {
                self.frame
                    .decode_blocks(&mut self.input, BlockDecodingStrategy::UptoBlocks(1))
                    .map_err(io::Error::other)?;
            }
        }
    }
}
