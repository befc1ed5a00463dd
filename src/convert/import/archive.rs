//! The oplog in a `mongodump --archive` file.
//!
//! After its mark, an archive is a series of sections, each some documents and a terminator. The
//! first lists the collections. Each later one starts with a header that names a collection, and
//! either holds some of its documents or ends it with a checksum of them all.

use crc::{CRC_64_XZ, Crc, Table};

use super::bson_records::peek_record;
use super::error::ImportCause;
use super::input::Input;
use super::sink::Sink;
use crate::format::fields::Fields;

pub(super) const MARK: &[u8] = b"\x6d\xe2\x99\x81";
const TERMINATOR: &[u8] = b"\xff\xff\xff\xff";

/// The database and collection of an oplog: from `--oplog`, or from a dump of `local`.
const OPLOG_NAMES: [(&str, &str); 2] = [("", "oplog"), ("local", "oplog.rs")];

/// What Go, and so `mongodump`, calls CRC-64 ECMA.
static CHECKSUM: Crc<u64, Table<16>> = Crc::<u64, Table<16>>::new(&CRC_64_XZ);

pub(super) fn copy(
    mut input: Input<'_>,
    gzipped: bool,
    sink: &mut impl Sink,
) -> Result<(), ImportCause> {
    input.consume(MARK.len());
    let mut oplog = None;
    while let Some(listed) = next_in_section(&mut input, 1)? {
        let name = OPLOG_NAMES.into_iter().find(|&name| is_for(listed, name));
        oplog = oplog.or(name);
    }
    let oplog = oplog.ok_or(ImportCause::Archive { gzipped })?;

    let (mut digest, mut stored) = (CHECKSUM.digest(), None);
    while !input.peek(1).is_empty() {
        let Some(header) = next_in_section(&mut input, sink.next_number())? else {
            let reason = "a section of the archive has no header";
            return Err(input.bad_record(sink.next_number(), reason));
        };
        let is_oplog = is_for(header, oplog);
        if is_oplog {
            stored = final_checksum(header);
        }
        while let Some(document) = next_in_section(&mut input, sink.next_number())? {
            if is_oplog {
                digest.update(document);
                sink.put(&[document])?;
            }
        }
    }
    input.check_ending(sink.next_number())?;
    let reason = match stored {
        Some(stored) if stored == digest.finalize() => return Ok(()),
        Some(_) => "the archive's oplog fails its checksum",
        None => "the archive ends before its oplog does",
    };
    Err(input.bad_record(sink.next_number(), reason))
}

/// Takes the section's next document, or its terminator.
fn next_in_section<'a>(
    input: &'a mut Input<'_>,
    number: u64,
) -> Result<Option<&'a [u8]>, ImportCause> {
    if input.peek(TERMINATOR.len()).starts_with(TERMINATOR) {
        input.consume(TERMINATOR.len());
        return Ok(None);
    }
    match peek_record(input, number)? {
        Some(len) => Ok(Some(input.take_buffered(len))),
        None => Err(input.bad_record(number, "the archive ends inside a section")),
    }
}

fn is_for(header: &[u8], (database, collection): (&str, &str)) -> bool {
    let text = |key| Fields::of(header).get(key)?.text();
    text(b"db") == Some(database.as_bytes()) && text(b"collection") == Some(collection.as_bytes())
}

/// The checksum in a header that ends its collection.
fn final_checksum(header: &[u8]) -> Option<u64> {
    if Fields::of(header).get(b"EOF")?.value != [1] {
        return None;
    }
    Some(Fields::of(header).get(b"CRC")?.int64()?.cast_unsigned())
}
