//! Replicating a finished migration's target back to its source.
//!
//! A reversal is a migration of its own in a subdirectory, with the sides swapped: here the *source*
//! is the new deployment, and the *target* is the old one. It starts at the cutover, and adopts the
//! old deployment's collections where another migration would copy them.

mod adoption;
mod checks;
mod incomplete;
mod reversal;

pub(super) use adoption::adopt_target;
pub(super) use checks::check_reversal;
pub(super) use incomplete::find_incomplete;
pub(super) use reversal::{DIRECTORY_NAME, Reversal};
