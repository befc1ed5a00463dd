//! Bytes as the contents of JSON strings.

use base64::prelude::{BASE64_STANDARD, Engine};

/// Writes `text` escaped, without quotes. Returns whether it was UTF-8.
#[inline]
pub(super) fn escaped(text: &[u8], out: &mut Vec<u8>) -> bool {
    // With no early exit, the compiler checks many bytes at once.
    if text.iter().fold(true, |all, &byte| all & is_plain(byte)) {
        out.extend_from_slice(text);
        return true;
    }
    escape_each(text, out)
}

#[inline]
fn is_plain(byte: u8) -> bool {
    (b' '..=b'~').contains(&byte) & (byte != b'"') & (byte != b'\\')
}

fn escape_each(text: &[u8], out: &mut Vec<u8>) -> bool {
    let mut is_utf8 = true;
    for chunk in text.utf8_chunks() {
        let (valid, mut written) = (chunk.valid(), 0);
        for (at, character) in valid.char_indices().filter(|&(_, c)| needs_escape(c)) {
            out.extend_from_slice(&valid.as_bytes()[written..at]);
            escape(character, out);
            written = at + character.len_utf8();
        }
        out.extend_from_slice(&valid.as_bytes()[written..]);
        for _ in chunk.invalid() {
            escape(char::REPLACEMENT_CHARACTER, out);
            is_utf8 = false;
        }
    }
    is_utf8
}

fn needs_escape(character: char) -> bool {
    character.is_control() || matches!(character, '"' | '\\' | '\u{2028}' | '\u{2029}')
}

fn escape(character: char, out: &mut Vec<u8>) {
    out.push(b'\\');
    match character {
        '"' | '\\' => out.push(character as u8),
        '\u{8}' => out.push(b'b'),
        '\u{c}' => out.push(b'f'),
        '\n' => out.push(b'n'),
        '\r' => out.push(b'r'),
        '\t' => out.push(b't'),
        _ => {
            out.push(b'u');
            hex(&(character as u16).to_be_bytes(), out);
        }
    }
}

#[inline]
pub(super) fn hex(bytes: &[u8], out: &mut Vec<u8>) {
    hex::encode_to_slice(bytes, grow(out, bytes.len() * 2)).expect("the room is exact");
}

pub(super) fn base64(bytes: &[u8], out: &mut Vec<u8>) {
    let room = grow(out, bytes.len().div_ceil(3) * 4);
    let encoded = BASE64_STANDARD.encode_slice(bytes, room);
    encoded.expect("the room is exact");
}

#[inline]
fn grow(out: &mut Vec<u8>, len: usize) -> &mut [u8] {
    let start = out.len();
    out.resize(start + len, 0);
    &mut out[start..]
}
