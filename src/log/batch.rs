//! Records as a read returns them.

use std::fmt;
use std::iter::FusedIterator;
use std::ops::Range;
use std::slice;

use bson::{RawDocument, Timestamp};
use smallvec::SmallVec;

use super::origin::Origin;
use crate::disk::View;
use crate::format::frame::Kind;
use crate::format::{block, fields, payload, value};

/// Checked records that lie back to back, each after a header that ends in its kind.
#[derive(Clone)]
pub(crate) struct Run {
    pub(super) view: View,
    pub(super) offset: u64,
    pub(super) header_len: usize,
    pub(super) first_seq: u64,
    /// Each record's length when it was checked. Going by these, and not by the bytes, a batch
    /// yields all of its records even if another program writes to a mapped file.
    pub(super) lens: SmallVec<u32, 4>,
}

impl Run {
    pub fn seqs(&self) -> Range<u64> {
        self.first_seq..self.first_seq + self.lens.len() as u64
    }

    /// Whether the records come from a compressed block.
    pub fn is_unpacked(&self) -> bool {
        self.header_len == block::ENTRY_HEADER_LEN
    }

    fn owned_records(&self) -> impl Iterator<Item = OwnedRecord> {
        let mut end = self.offset;
        self.records().map(move |record| {
            let (offset, len) = (end + self.header_len as u64, record.bytes.len());
            end = offset + len as u64;
            let (view, seq, kind) = (self.view.clone(), record.seq, record.kind);
            OwnedRecord {
                view,
                offset,
                len,
                seq,
                kind,
            }
        })
    }

    pub fn records(&self) -> Records<'_> {
        Records {
            bytes: self.view.bytes_from(self.offset),
            header_len: self.header_len,
            next_seq: self.first_seq,
            lens: self.lens.iter(),
            later: [].iter(),
        }
    }
}

/// Consecutive records, already checked against their checksums.
///
/// The bytes stay valid for as long as the batch lives, even after the spool is advanced, closed
/// or deleted. The disk space under them is freed only when the batch is dropped.
#[derive(Clone)]
pub struct Batch {
    runs: SmallVec<Run, 1>,
    seqs: Range<u64>,
    pub(crate) origin: Origin,
}

impl Batch {
    pub(crate) fn starting_at(seq: u64, origin: Origin) -> Batch {
        Batch {
            runs: SmallVec::new(),
            seqs: seq..seq,
            origin,
        }
    }

    pub(super) fn push(&mut self, run: Run) {
        assert_eq!(run.first_seq, self.seqs.end, "a batch has no gaps");
        self.seqs.end = run.seqs().end;
        self.runs.push(run);
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        (self.seqs.end - self.seqs.start) as usize
    }

    /// Whether there are no records.
    pub fn is_empty(&self) -> bool {
        self.seqs.is_empty()
    }

    /// The records' sequence numbers. Its `end` is what to give
    /// [`advance_to`](crate::Spool::advance_to) once they are finished with.
    pub fn seqs(&self) -> Range<u64> {
        self.seqs.clone()
    }

    /// The records, in order.
    pub fn iter(&self) -> Records<'_> {
        Records {
            bytes: &[],
            header_len: 0,
            next_seq: self.seqs.start,
            lens: [].iter(),
            later: self.runs.iter(),
        }
    }

    /// The records, each as a value that can go to another thread. No bytes are copied: each keeps
    /// its part of the batch alive, and the disk space under it.
    pub fn owned_records(&self) -> impl Iterator<Item = OwnedRecord> {
        self.runs.iter().flat_map(Run::owned_records)
    }

    /// The first record.
    pub fn first(&self) -> Option<Record<'_>> {
        self.iter().next()
    }

    /// The last record.
    pub fn last(&self) -> Option<Record<'_>> {
        self.runs.iter().rev().find_map(|run| run.records().last())
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Batch").field(&self.seqs).finish()
    }
}

impl<'a> IntoIterator for &'a Batch {
    type Item = Record<'a>;
    type IntoIter = Records<'a>;

    fn into_iter(self) -> Records<'a> {
        self.iter()
    }
}

/// The records of a [`Batch`], in order.
#[derive(Clone)]
pub struct Records<'a> {
    bytes: &'a [u8],
    header_len: usize,
    next_seq: u64,
    lens: slice::Iter<'a, u32>,
    later: slice::Iter<'a, Run>,
}

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let len = loop {
            if let Some(&len) = self.lens.next() {
                break len as usize;
            }
            let run = self.later.next()?;
            *self = Records {
                later: self.later.clone(),
                ..run.records()
            };
        };
        let (entry, rest) = self.bytes.split_at(self.header_len + len);
        let record = Record {
            seq: self.next_seq,
            kind: entry[self.header_len - 1],
            bytes: &entry[self.header_len..],
        };
        self.bytes = rest;
        self.next_seq += 1;
        Some(record)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let later: usize = self.later.clone().map(|run| run.lens.len()).sum();
        let len = self.lens.len() + later;
        (len, Some(len))
    }
}

impl ExactSizeIterator for Records<'_> {}
impl FusedIterator for Records<'_> {}

impl fmt::Debug for Records<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}

/// One record, borrowed from its [`Batch`].
#[derive(Clone, Copy)]
pub struct Record<'a> {
    seq: u64,
    kind: u8,
    bytes: &'a [u8],
}

impl<'a> Record<'a> {
    /// Its sequence number. The first record of a spool is 1.
    #[inline]
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// Its place in the batch that it was put with.
    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        Kind::decode(self.kind).expect("the scanner checked the kind")
    }

    /// The bytes that were put.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The bytes that were given to [`put_bytes`](crate::Spool::put_bytes), or `None` for any other
    /// record.
    #[inline]
    pub fn payload(&self) -> Option<&'a [u8]> {
        payload::unwrap(self.bytes)
    }

    /// The bytes as a document. Its fields are parsed, and may prove malformed, as they are used.
    pub fn document(&self) -> &'a RawDocument {
        RawDocument::from_bytes(self.bytes).expect("the scanner checked length and terminator")
    }

    /// The value that [`put_value`](crate::Spool::put_value) stored. It may borrow from the batch.
    ///
    /// # Errors
    ///
    /// If the fields are malformed, are not those of a `T`, or nest more than 256 levels deep. In a
    /// debug build, also if decoding needs more than 1.5 MiB of stack.
    pub fn value<T: serde::Deserialize<'a>>(&self) -> bson::error::Result<T> {
        value::decode(self.bytes)
    }

    /// Its top-level `ts`, if it has one that is a timestamp.
    pub fn ts(&self) -> Option<Timestamp> {
        fields::ts(self.bytes)
    }
}

impl AsRef<[u8]> for Record<'_> {
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

/// Leaves out the contents, which do not belong in logs.
impl fmt::Debug for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut record = f.debug_struct("Record");
        record
            .field("seq", &self.seq)
            .field("len", &self.bytes.len());
        record.finish()
    }
}

/// A record that does not borrow from its batch. Made by [`Batch::owned_records`].
#[derive(Clone)]
pub struct OwnedRecord {
    view: View,
    offset: u64,
    len: usize,
    seq: u64,
    kind: u8,
}

impl OwnedRecord {
    /// The same record under the number that it had in another spool.
    pub(crate) fn with_seq(self, seq: u64) -> OwnedRecord {
        OwnedRecord { seq, ..self }
    }

    /// It as a [`Record`], which has the rest of the methods.
    #[inline]
    pub fn as_record(&self) -> Record<'_> {
        Record {
            seq: self.seq,
            kind: self.kind,
            bytes: &self.view.bytes_from(self.offset)[..self.len],
        }
    }

    /// As [`Record::seq`].
    #[inline]
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// As [`Record::bytes`].
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.as_record().bytes()
    }

    /// As [`Record::payload`].
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        self.as_record().payload()
    }

    /// As [`Record::value`].
    pub fn value<'a, T: serde::Deserialize<'a>>(&'a self) -> bson::error::Result<T> {
        self.as_record().value()
    }
}

impl AsRef<[u8]> for OwnedRecord {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

impl fmt::Debug for OwnedRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_record().fmt(f)
    }
}
