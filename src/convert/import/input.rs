//! A read buffer that grows to hold one whole record.

use std::io::{self, Read};

use super::error::ImportCause;

/// Large enough to make system calls rare, and small enough to be in cache when it is put.
const READ_BYTES: usize = 256 << 10;

pub(super) struct Input<'a> {
    source: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// The place in the source of `buffer[start]`.
    offset: u64,
    /// How the source ended. An error waits here until the bytes before it have been used.
    ending: Option<io::Result<()>>,
}

impl<'a> Input<'a> {
    pub fn new(source: impl Read + 'a) -> Input<'a> {
        Input {
            source: Box::new(source),
            buffer: vec![0; READ_BYTES],
            start: 0,
            end: 0,
            offset: 0,
            ending: None,
        }
    }

    pub fn buffered(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
        self.offset += len as u64;
    }

    /// Consumes `len` bytes that are buffered, and returns them.
    pub fn take_buffered(&mut self, len: usize) -> &[u8] {
        self.consume(len);
        &self.buffer[self.start - len..self.start]
    }

    /// Passes over `len` bytes, which must be there.
    pub fn skip(&mut self, len: u64) -> io::Result<()> {
        if io::copy(&mut self.take(len), &mut io::sink())? < len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }

    /// Whether every byte is consumed. If the source failed there, that is the error.
    pub fn is_at_end(&mut self) -> io::Result<bool> {
        if !self.peek(1).is_empty() {
            return Ok(false);
        }
        self.take_ending()?;
        Ok(true)
    }

    /// Everything buffered, which is at least `len` bytes unless the source ends or fails first.
    pub fn peek(&mut self, len: usize) -> &[u8] {
        if self.buffered().len() < len && self.ending.is_none() {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            self.buffer.resize(self.buffer.len().max(len), 0);
            while self.end < len && self.ending.is_none() {
                self.read_once();
            }
        }
        self.buffered()
    }

    fn read_once(&mut self) {
        match self.source.read(&mut self.buffer[self.end..]) {
            Ok(0) => self.ending = Some(Ok(())),
            Ok(len) => self.end += len,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => self.ending = Some(Err(error)),
        }
    }

    /// After a short peek, tells a source that failed from one that ended.
    pub fn check_ending(&mut self, number: u64) -> Result<(), ImportCause> {
        let ending = self.take_ending();
        ending.map_err(|error| self.bad_record(number, format!("it cannot be read: {error}")))
    }

    fn take_ending(&mut self) -> io::Result<()> {
        self.ending.replace(Ok(())).unwrap_or(Ok(()))
    }

    /// The error for the record that starts here.
    pub fn bad_record(&self, number: u64, reason: impl Into<String>) -> ImportCause {
        ImportCause::Record {
            number,
            offset: self.offset,
            reason: reason.into(),
        }
    }
}

/// Lets a decoder take over, beginning with the bytes that were peeked at.
impl Read for Input<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.is_at_end()? {
            return Ok(0);
        }
        let len = self.buffered().read(out)?;
        self.consume(len);
        Ok(len)
    }
}
