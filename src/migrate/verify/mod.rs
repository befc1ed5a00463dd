//! Verifying the target against the source while both take writes.
//!
//! The replay pauses at an entry, and the source is read as it was then. A check that passes is
//! final, because any later change on either side queues another. A check that fails is a
//! difference only once the source's later entries show no reason for it, twice in a row.

mod capabilities;
pub(super) mod changes;
mod definitions;
mod documents;
mod feed;
pub(super) mod queue;
mod report;
pub(super) mod store;
pub(super) mod verifier;
