//! What a worker and ingest's delivery loop do when the user's code fails: catch the failure, back
//! off, store a dead letter, and take it back when it is resubmitted.

mod backoff;
mod letter;
mod letter_set;
mod panics;
mod reserve;
mod store;

pub(crate) use backoff::Backoff;
pub(crate) use letter::{LetterAssembler, Note, StoredLetter};
pub(crate) use letter_set::LetterSet;
pub(crate) use panics::{catch_panic, describe_panic};
pub(crate) use reserve::Reserve;
pub(crate) use store::DeadLetterStore;

/// The error of type `T` that `error` is, or that is among its sources.
pub(crate) fn find_cause<T: std::error::Error + 'static>(error: &crate::BoxError) -> Option<&T> {
    let first: &(dyn std::error::Error + 'static) = &**error;
    let mut sources = std::iter::successors(Some(first), |error| error.source());
    sources.find_map(|error| error.downcast_ref())
}
