//! `migrate` and `compare`.

mod abort;
mod compare;
pub mod control;
mod cutover;
mod cutover_checks;
mod eviction;
mod failures;
mod guide;
mod initial_sync;
mod load;
mod ownership;
mod planted;
mod preflight;
pub mod random;
pub mod random_workload;
mod recopy;
pub mod renames;
mod reverse;
mod schema;
pub mod support;
pub mod users;
mod verification;
mod versions;
mod write_block;
