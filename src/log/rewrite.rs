//! Writing a new version of a segment beside the old one, for compression and for repair.

use std::ops::Range;

use super::batch::Run;
use super::names;
use crate::disk::{Dir, File, Mode};
use crate::error::Result;
use crate::format::block::Block;
use crate::format::frame::{self, Codec, Kind};
use crate::format::segment::{Header, SegmentName};

const WRITE_LEN: usize = 1 << 20;

/// The new file is removed unless it is installed.
pub(crate) struct Rewrite<'a> {
    dir: &'a Dir,
    name: SegmentName,
    output: Output,
    /// `None` to store records plain.
    block: Option<Block>,
    installed: bool,
}

struct Output {
    file: File,
    codec: Codec,
    buffer: Vec<u8>,
    written: u64,
}

impl<'a> Rewrite<'a> {
    pub fn start(dir: &'a Dir, header: Header, compress: bool) -> Result<Rewrite<'a>> {
        Ok(Rewrite {
            dir,
            name: header.name,
            output: Output {
                file: dir.open_file(names::temporary(header.name), Mode::Create)?,
                codec: Codec::new(&header),
                buffer: header.encode().into(),
                written: 0,
            },
            block: compress.then(Block::default),
            installed: false,
        })
    }

    pub fn push_records(&mut self, run: &Run) -> Result<()> {
        for record in run.records() {
            let (seq, kind, bytes) = (record.seq(), record.kind(), record.bytes());
            let Some(block) = &mut self.block else {
                self.output.push(seq, kind, bytes)?;
                continue;
            };
            if !block.has_room_for(bytes) {
                self.output.push_block(block)?;
            }
            block.push(seq, kind, bytes);
        }
        Ok(())
    }

    pub fn push_hole(&mut self, seqs: Range<u64>) -> Result<()> {
        self.end_block()?;
        self.output
            .push(seqs.start, Kind::Hole, &frame::encode_hole(seqs))
    }

    fn end_block(&mut self) -> Result<()> {
        match &mut self.block {
            Some(block) => self.output.push_block(block),
            None => Ok(()),
        }
    }

    /// Writes what is left, and returns the new length.
    pub fn finish(&mut self) -> Result<u64> {
        self.end_block()?;
        self.output.flush()?;
        Ok(self.output.written)
    }

    /// The new file, which must be finished and synced before it is installed.
    pub fn file(&self) -> &File {
        &self.output.file
    }

    /// Replaces the old version atomically. That is durable once the directory is synced.
    pub fn install(mut self) -> Result<()> {
        self.dir.rename(names::temporary(self.name), self.name)?;
        self.installed = true;
        Ok(())
    }
}

impl Drop for Rewrite<'_> {
    fn drop(&mut self) {
        if !self.installed {
            self.dir.discard(names::temporary(self.name));
        }
    }
}

impl Output {
    fn push(&mut self, seq: u64, kind: Kind, body: &[u8]) -> Result<()> {
        let start = self.buffer.len();
        self.buffer
            .resize(start + frame::HEADER_LEN + body.len(), 0);
        self.codec.encode(
            &mut self.buffer[start..],
            self.written + start as u64,
            seq,
            kind,
            body,
        );
        if self.buffer.len() >= WRITE_LEN {
            self.flush()?;
        }
        Ok(())
    }

    /// Empties `block`, storing its records plain if they do not shrink.
    fn push_block(&mut self, block: &mut Block) -> Result<()> {
        let first_seq = block.first_seq();
        match block.pack() {
            Some(body) => self.push(first_seq, Kind::Block, body)?,
            None => {
                for (seq, (kind, record)) in (first_seq..).zip(block.records()) {
                    self.push(seq, kind, record)?;
                }
            }
        }
        block.clear();
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.file.write_at(&self.buffer, self.written)?;
        self.written += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }
}
