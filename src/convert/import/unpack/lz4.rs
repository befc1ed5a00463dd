//! LZ4 frames, one after another.

use std::io::{self, Read};

use lz4_flex::frame::FrameDecoder;

use crate::convert::import::input::Input;

pub(super) struct Decoder<'a>(FrameDecoder<Input<'a>>);

impl<'a> Decoder<'a> {
    pub fn new(input: Input<'a>) -> Decoder<'a> {
        Decoder(FrameDecoder::new(input))
    }
}

impl Read for Decoder<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        // `FrameDecoder` returns nothing after each frame, and after an empty block. One more read
        // at the end of the input fails if a frame is unfinished.
        loop {
            let was_at_end = self.0.get_mut().is_at_end()?;
            let len = self.0.read(out)?;
            if len > 0 || was_at_end || out.is_empty() {
                return Ok(len);
            }
        }
    }
}
