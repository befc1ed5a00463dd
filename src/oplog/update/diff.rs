//! `$v: 2` diffs.
//!
//! A document's diff has the sections `d` (delete), `u` (update in place), `i` (insert at the end)
//! and `b` (replace the end of a binary value), and `s<field>` for the diff of each inner document or
//! array. An array's diff starts with `a: true`, may give a new length in `l`, and then has
//! `u<index>` and `s<index>` in order.

use bson::spec::ElementType;

use super::output::{Output, Result, UpdateError, checked_fields, for_each_field, parse_index};
use crate::format::fields::{Field, Fields};

#[derive(Clone, Copy)]
enum Change<'a> {
    Delete,
    Update(Field<'a>),
    Insert(Field<'a>),
    Binary(&'a [u8]),
    Inner(&'a [u8]),
}

struct Named<'a> {
    key: &'a [u8],
    change: Change<'a>,
    /// Its place in the diff, which is the order of the fields that are added.
    order: usize,
    is_in_document: bool,
}

pub(super) fn apply_to_document(document: &[u8], diff: &[u8], out: &mut Output) -> Result {
    let mut changes = read_document_diff(diff)?;
    for_each_field(document, |old| {
        let Ok(index) = changes.binary_search_by(|named| named.key.cmp(old.key)) else {
            out.field(old);
            return Ok(());
        };
        if std::mem::replace(&mut changes[index].is_in_document, true) {
            return Err(UpdateError::repeated(old.key));
        }
        match changes[index].change {
            Change::Delete | Change::Insert(_) => {}
            Change::Update(new) => out.field(new),
            Change::Binary(diff) => apply_to_binary(old, diff, out)?,
            Change::Inner(diff) => apply_to_value(old.key, Some(old), diff, out)?,
        }
        Ok(())
    })?;

    changes.sort_unstable_by_key(|named| named.order);
    for named in changes {
        match named.change {
            Change::Insert(new) => out.field(new),
            Change::Update(new) if !named.is_in_document => out.field(new),
            _ => {}
        }
    }
    Ok(())
}

/// The changes, sorted by field.
fn read_document_diff(diff: &[u8]) -> Result<Vec<Named<'_>>> {
    let mut changes = Vec::new();
    let mut add = |key, change| {
        changes.push(Named {
            key,
            change,
            order: changes.len(),
            is_in_document: false,
        });
    };
    let mut sections_left: &[u8] = b"duibs";
    for_each_field(diff, |section| {
        let body = section.document().ok_or(UpdateError::Malformed)?;
        let (&name, key) = section.key.split_first().ok_or(UpdateError::Malformed)?;
        let place = sections_left.iter().position(|&left| left == name);
        let place = place.ok_or(UpdateError::Malformed)?;
        if name == b's' {
            sections_left = b"s";
            add(key, Change::Inner(body));
            return Ok(());
        }
        if !key.is_empty() {
            return Err(UpdateError::Malformed);
        }
        sections_left = &sections_left[place + 1..];
        for_each_field(body, |field| {
            let change = match name {
                b'd' => Change::Delete,
                b'u' => Change::Update(field),
                b'i' => Change::Insert(field),
                _ => Change::Binary(field.document().ok_or(UpdateError::Malformed)?),
            };
            add(field.key, change);
            Ok(())
        })
    })?;
    changes.sort_unstable_by_key(|named| named.key);
    match changes.windows(2).find(|pair| pair[0].key == pair[1].key) {
        Some(pair) => Err(UpdateError::repeated(pair[0].key)),
        None => Ok(changes),
    }
}

fn apply_to_value(key: &[u8], old: Option<Field<'_>>, diff: &[u8], out: &mut Output) -> Result {
    let first = Fields::of(diff).next().ok_or(UpdateError::Malformed)?;
    match old {
        Some(old) if first.key == b"a" && old.kind == ElementType::Array => {
            out.nested(old.kind, key, |out| apply_to_array(old.value, diff, out))
        }
        Some(old) if first.key != b"a" && old.kind == ElementType::EmbeddedDocument => {
            out.nested(old.kind, key, |out| apply_to_document(old.value, diff, out))
        }
        // The document is ahead of this entry, so a later one replaces the value.
        _ => {
            out.null(key);
            Ok(())
        }
    }
}

fn apply_to_array(array: &[u8], diff: &[u8], out: &mut Output) -> Result {
    let fields = checked_fields(diff)?;
    let (new_len, fields) = match &fields[..] {
        [mark, ..] if mark.kind != ElementType::Boolean || mark.value != [1] => {
            return Err(UpdateError::Malformed);
        }
        [_, len, rest @ ..] if len.key == b"l" => {
            let len = len.int32().and_then(|len| usize::try_from(len).ok());
            (Some(len.ok_or(UpdateError::Malformed)?), rest)
        }
        _ => (None, &fields[1..]),
    };

    let (mut changes, mut changed_len) = (Vec::new(), 0);
    for &field in fields {
        let (&name, digits) = field.key.split_first().ok_or(UpdateError::Malformed)?;
        let index = parse_index(digits).filter(|&index| index >= changed_len);
        let index = index.ok_or(UpdateError::Malformed)?;
        changed_len = index.saturating_add(1);
        changes.push(match (name, field.document()) {
            (b'u', _) => (index, Change::Update(field)),
            (b's', Some(diff)) => (index, Change::Inner(diff)),
            _ => return Err(UpdateError::Malformed),
        });
    }
    let old = checked_fields(array)?;
    let len = new_len.unwrap_or(old.len().max(changed_len));
    if changed_len > len {
        return Err(UpdateError::Malformed);
    }
    out.elements(&old, len, &changes, |out, key, old, change| match *change {
        Change::Inner(diff) => apply_to_value(key, old, diff, out),
        Change::Update(new) => {
            out.field(Field { key, ..new });
            Ok(())
        }
        _ => unreachable!("an array has no other change"),
    })
}

/// `{o: offset, d: bytes}` replaces a time-series bucket's column from that offset on.
fn apply_to_binary(old: Field<'_>, diff: &[u8], out: &mut Output) -> Result {
    const HEADER_LEN: usize = 5;
    let offset = Fields::of(diff).get(b"o").and_then(|offset| offset.int32());
    let offset = offset.and_then(|offset| usize::try_from(offset).ok());
    let data = Fields::of(diff)
        .get(b"d")
        .filter(|data| data.kind == ElementType::Binary);
    let (Some(offset), Some(data)) = (offset, data) else {
        return Err(UpdateError::Malformed);
    };
    let (start, data) = (HEADER_LEN + offset, &data.value[HEADER_LEN..]);
    // Either means that the document is ahead of this entry.
    if old.kind != ElementType::Binary || old.value.len() < start {
        out.field(old);
        return Ok(());
    }
    let mut value = [&old.value[..start], data].concat();
    let len = (value.len() - HEADER_LEN) as u32;
    value[..4].copy_from_slice(&len.to_le_bytes());
    out.field(Field {
        value: &value,
        ..old
    });
    Ok(())
}
