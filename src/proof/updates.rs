//! Malformed and hostile updates. The tests against a server cover what sound ones must give.

use bson::{Bson, Document, doc};

use crate::oplog::update::apply_update;

/// The words of both forms of update, so that short inputs reach far into them.
const KEYS: [&str; 20] = [
    "a",
    "b",
    "d",
    "u",
    "i",
    "l",
    "o",
    "0",
    "1",
    "u0",
    "u2",
    "s0",
    "s1",
    "sa",
    "sb",
    "a.b",
    "a.1",
    "u4000000000",
    "",
    "_id",
];

/// The body of the fuzz target: a document and an update, built from `data` and then damaged by it.
pub fn update(data: &[u8]) {
    let mut input = data.iter().copied();
    let (stored, body) = (document(&mut input, 0), document(&mut input, 0));
    let update = match input.next().unwrap_or(0) % 4 {
        0 => doc! { "$set": body },
        1 => doc! { "$v": 1, "$unset": body },
        _ => doc! { "$v": 2, "diff": body },
    };
    let (mut stored, mut update) = (stored.to_vec().unwrap(), update.to_vec().unwrap());
    if let Ok(result) = apply_update(&stored, &update) {
        Document::from_reader(&result[..]).expect("sound BSON gives sound BSON");
    }
    while let (Some(at), Some(byte)) = (input.next(), input.next()) {
        let bytes = if at % 2 == 0 {
            &mut stored
        } else {
            &mut update
        };
        let at = usize::from(at / 2) % bytes.len();
        bytes[at] = byte;
        if let Ok(result) = apply_update(&stored, &update) {
            assert!(crate::format::document::has_envelope(&result));
        }
    }
}

fn document(input: &mut impl Iterator<Item = u8>, depth: usize) -> Document {
    let mut fields = Document::new();
    for _ in 0..input.next().unwrap_or(0) % 4 {
        let key = KEYS[usize::from(input.next().unwrap_or(0)) % KEYS.len()];
        fields.insert(key, value(input, depth));
    }
    fields
}

fn value(input: &mut impl Iterator<Item = u8>, depth: usize) -> Bson {
    let choice = input.next().unwrap_or(0);
    match choice % 8 {
        0 => true.into(),
        1 => i32::from(choice / 8).into(),
        2 => bson::Binary {
            subtype: bson::spec::BinarySubtype::Generic,
            bytes: vec![choice; 3],
        }
        .into(),
        _ if depth > 20 => Bson::Null,
        3 => document(input, depth + 1)
            .into_iter()
            .map(|(_, value)| value)
            .collect(),
        _ => document(input, depth + 1).into(),
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;
    use crate::oplog::update::UpdateError;

    fn apply_diff(stored: Document, diff: Document) -> Result<Vec<u8>, UpdateError> {
        let update = doc! { "$v": 2, "diff": diff };
        apply_update(&stored.to_vec().unwrap(), &update.to_vec().unwrap())
    }

    #[test]
    fn a_malformed_diff_is_an_error() {
        for diff in [
            doc! { "x": {} },
            doc! { "u": 1 },
            doc! { "i": { "b": 1 }, "d": { "c": false } },
            doc! { "sa": {} },
            doc! { "sa": { "a": true, "u1": 0, "u0": 0 } },
            doc! { "sa": { "a": true, "l": -1 } },
            doc! { "sa": { "a": true, "l": 1, "u1": 0 } },
            doc! { "b": { "a": { "o": 0 } } },
        ] {
            let outcome = apply_diff(doc! { "a": [1] }, diff.clone());
            assert_eq!(outcome, Err(UpdateError::Malformed), "{diff}");
        }
    }

    #[test]
    fn a_diff_cannot_exhaust_the_stack_or_the_memory() {
        let wrap = |key: &str, mut inner: Vec<u8>| {
            for _ in 0..5000 {
                let len = (inner.len() + key.len() + 7) as u32;
                inner = [
                    &len.to_le_bytes(),
                    &[3][..],
                    key.as_bytes(),
                    &[0],
                    &inner,
                    &[0],
                ]
                .concat();
            }
            bson::RawDocumentBuf::from_bytes(inner).unwrap()
        };
        let stored = wrap("a", rawdoc! {}.into_bytes());
        let update =
            rawdoc! { "$v": 2, "diff": wrap("sa", rawdoc! { "u": { "b": 1 } }.into_bytes()) };
        assert_eq!(
            apply_update(stored.as_bytes(), update.as_bytes()),
            Err(UpdateError::TooDeep)
        );

        let padded = apply_diff(
            doc! { "a": [] },
            doc! { "sa": { "a": true, "l": i32::MAX } },
        );
        assert_eq!(padded, Err(UpdateError::TooLarge));
    }

    #[test]
    fn a_field_that_occurs_twice_is_an_error_only_if_it_is_changed() {
        let stored = rawdoc! { "a": 1, "a": 2, "b": 3 };
        let set = |key: &str| {
            let update = doc! { "$v": 2, "diff": { "u": { key: 9 } } };
            apply_update(stored.as_bytes(), &update.to_vec().unwrap())
        };
        assert_eq!(set("a"), Err(UpdateError::RepeatedField("a".into())));
        assert_eq!(
            set("b"),
            Ok(rawdoc! { "a": 1, "a": 2, "b": 9 }.into_bytes())
        );

        let both = apply_diff(doc! {}, doc! { "d": { "a": false }, "u": { "a": 1 } });
        assert_eq!(both, Err(UpdateError::RepeatedField("a".into())));
    }
}
