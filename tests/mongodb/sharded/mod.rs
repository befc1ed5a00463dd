//! Sharded clusters as sources, and as targets that get shard keys.

pub mod bank;
mod capture;
mod ddl;
mod duplicates;
pub mod random;
mod reverse;
mod target;
mod topology;

use crate::migrate::support::{TestMigration, assert_contents_equal, read_contents};
use crate::server::Server;

/// `mongos` has no `dbHash`.
#[track_caller]
fn assert_deployments_equal(source: &Server, target: &Server) {
    assert_contents_equal(&read_contents(source, false), &read_contents(target, false));
}

#[track_caller]
fn assert_cuts_over_equal(migration: &TestMigration, source: &Server, target: &Server) {
    migration
        .spawn_cutover(&[])
        .assert_exit(0, "It was verified");
    assert_deployments_equal(source, target);
}
