//! Compressed input. Each decoder reads joined files to their end, checks every checksum, fails if
//! the input is cut short, and has a fixed limit on its memory.

mod lz4;
mod snappy;
mod zstd;

use flate2::read::MultiGzDecoder;

use super::input::Input;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    Gzip,
    Lz4,
    /// Snappy's framed form, or S2, which extends it.
    Snappy,
    Zstd,
}

impl Packing {
    /// The bytes that [`Packing::of`] needs.
    pub const MARK_LEN: usize = 10;

    pub fn of(start: &[u8]) -> Option<Packing> {
        match start {
            [0x1f, 0x8b, 0x08, ..] => Some(Packing::Gzip),
            [0x04, 0x22, 0x4d, 0x18, ..] => Some(Packing::Lz4),
            // The second is a frame to skip, which `pzstd` starts with.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Some(Packing::Zstd)
            }
            [0xff, 6, 0, 0, rest @ ..] if snappy::is_name(rest.get(..6)?) => Some(Packing::Snappy),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Packing::Gzip => "gzip",
            Packing::Lz4 => "LZ4",
            Packing::Snappy => "Snappy or S2",
            Packing::Zstd => "zstd",
        }
    }

    pub fn unpack(self, input: Input<'_>) -> Input<'_> {
        match self {
            Packing::Gzip => Input::new(MultiGzDecoder::new(input)),
            Packing::Lz4 => Input::new(lz4::Decoder::new(input)),
            Packing::Snappy => Input::new(snappy::Decoder::new(input)),
            Packing::Zstd => Input::new(zstd::Decoder::new(input)),
        }
    }
}
