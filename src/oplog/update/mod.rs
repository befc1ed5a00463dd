//! Applying an update entry to a document's bytes, as a MongoDB secondary does.

mod diff;
mod modifiers;
mod output;

use bson::spec::ElementType;

pub use self::output::UpdateError;
use self::output::{Output, checked_fields};
use crate::format::document;
use crate::format::fields::Field;

/// Returns what an oplog entry's update, its `o`, makes of `document`.
///
/// The update is a replacement, a `$v: 2` diff, or the `$set` and `$unset` of sources before
/// MongoDB 5.0. Fields that it does not name keep their bytes. Where the document has a value of
/// another type than the update expects, as in a copy that is ahead of the entry, the result is
/// what the server would store, and later entries put it right.
///
/// # Errors
///
/// If either is malformed, if the update nests more than 200 levels deep or changes a field that
/// occurs twice, or if the result would be larger than any record.
pub fn apply_update(document: &[u8], update: &[u8]) -> Result<Vec<u8>, UpdateError> {
    if !document::has_envelope(document) || !document::has_envelope(update) {
        return Err(UpdateError::Malformed);
    }
    // A replacement may have a field called `$v`, but no other update has an `_id`.
    let fields = checked_fields(update)?;
    if fields.iter().any(|field| field.key == b"_id") {
        return Ok(update.to_vec());
    }
    let mut out = Output::new(document.len() + update.len());
    match fields.iter().find(|field| field.key == b"diff") {
        Some(diff) if fields.len() == 2 && version(&fields) == Some(2) => {
            let diff = diff.document().ok_or(UpdateError::Malformed)?;
            diff::apply_to_document(document, diff, &mut out)?;
        }
        None if version(&fields) == Some(1) => modifiers::apply(document, &fields, &mut out)?,
        _ => return Err(UpdateError::UnknownForm),
    }
    out.finish()
}

/// The oldest sources give none, which means 1.
fn version(update: &[Field<'_>]) -> Option<i64> {
    match update.iter().find(|field| field.key == b"$v") {
        Some(field) if field.kind == ElementType::Int32 => field.int32().map(i64::from),
        Some(field) => field.int64(),
        None => Some(1),
    }
}
