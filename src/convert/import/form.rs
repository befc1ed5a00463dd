//! Telling the forms of input apart by their content.

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::error::ImportCause;
use super::input::Input;
use super::sink::Sink;
use super::unpack::Packing;
use super::{archive, bson_records, json_records};
use crate::MAX_RECORD_BYTES;
use crate::format::document::stated_len;
use crate::format::fields::Fields;

const UTF_16_LE: &[u8] = b"\xff\xfe";

/// Packings that are recognised only to be refused: the name, and a mark with its offset.
const UNSUPPORTED: [(&str, usize, &[u8]); 14] = [
    ("7z", 0, b"7z\xbc\xaf\x27\x1c"),
    ("bzip2", 0, b"BZh"),
    ("compress", 0, b"\x1f\x9d\x90"),
    ("legacy LZ4", 0, b"\x02\x21\x4c\x18"),
    ("lzip", 0, b"LZIP"),
    ("LZMA", 0, b"\x5d\x00\x00\x80\x00"),
    ("lzop", 0, b"\x89LZO"),
    ("MinLZ", 0, b"\xff\x06\x00\x00MinLz"),
    ("RAR", 0, b"Rar!\x1a\x07"),
    ("tar", 257, b"ustar\0"),
    ("tar", 257, b"ustar  \0"),
    ("xz", 0, b"\xfd7zXZ\0"),
    ("zip", 0, b"PK\x03\x04"),
    ("zlib", 0, b"\x78\x9c"),
];

/// Unpacks `input`, and gives its records to `sink`.
pub(super) fn copy(mut input: Input<'_>, sink: &mut impl Sink) -> Result<(), ImportCause> {
    let outer = packing(&mut input);
    if let Some(outer) = outer {
        input = outer.unpack(input);
        if let Some(inner) = packing(&mut input) {
            let (outer, inner) = (outer.name(), inner.name());
            let reason = format!("the input is {inner} inside {outer}; unpack it once first");
            return Err(input.bad_record(1, reason));
        }
    }
    for (name, offset, mark) in UNSUPPORTED {
        if has_mark_at(&mut input, offset, mark) {
            return Err(ImportCause::Unsupported { packing: name });
        }
    }
    if has_mark(&mut input, archive::MARK) {
        return archive::copy(input, outer == Some(Packing::Gzip), sink);
    }
    if is_bson(&mut input) {
        return bson_records::copy(input, sink);
    }
    // Passing UTF-8 through lets the parser refuse bad bytes, where a decoder would hide them.
    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(input);
    json_records::copy(Input::new(text), sink)
}

/// Whether no record of the input can be trusted until all of it has been read. A checksum comes
/// after the bytes that it covers, and a first record that is malformed may be no record at all.
pub(super) fn is_trusted_only_whole(input: &mut Input<'_>) -> bool {
    packing(input).is_some()
        || has_mark(input, archive::MARK)
        || (is_bson(input) && !starts_with_document(input))
}

fn packing(input: &mut Input<'_>) -> Option<Packing> {
    let packing = Packing::of(input.peek(Packing::MARK_LEN))?;
    (!starts_with_document(input)).then_some(packing)
}

/// Four bytes of JSON in UTF-8 or big-endian UTF-16 end in a tab or above, which as a length is
/// over the limit. So a length that begins with `{` or `[` misleads nobody.
fn is_bson(input: &mut Input<'_>) -> bool {
    first_len(input).is_some() && !has_mark(input, UTF_16_LE)
}

fn has_mark(input: &mut Input<'_>, mark: &[u8]) -> bool {
    has_mark_at(input, 0, mark)
}

/// Whether the input has `mark`, and does not start with a document that merely spells it.
fn has_mark_at(input: &mut Input<'_>, offset: usize, mark: &[u8]) -> bool {
    let end = offset + mark.len();
    !starts_with_document(input) && input.peek(end).get(offset..end) == Some(mark)
}

fn first_len(input: &mut Input<'_>) -> Option<usize> {
    stated_len(input.peek(4)).filter(|&len| len <= MAX_RECORD_BYTES)
}

/// Whether the input starts with fields that fill the stated length exactly.
fn starts_with_document(input: &mut Input<'_>) -> bool {
    let Some(document) = first_len(input).and_then(|len| input.peek(len).get(..len)) else {
        return false;
    };
    let mut fields = Fields::of(document);
    fields.by_ref().for_each(drop);
    fields.rest() == [0]
}
