//! Moving a live replica set or sharded cluster to another deployment, and comparing two deployments.
//! `docs/migration.md` has the guarantees and their limits, and `docs/architecture.md` the design.
//!
//! ```no_run
//! use oplog_spool::migrate::Migration;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (source, target) = ("mongodb://127.0.0.1:27017", "mongodb://127.0.0.1:27018");
//! let migration = Migration::new("migration", source, target);
//! let monitor = migration.monitor();
//! let running = std::thread::spawn(move || migration.run());
//! while !monitor.progress().is_in_sync() && !running.is_finished() {
//!     std::thread::sleep(std::time::Duration::from_millis(100));
//! }
//!
//! // Stop the application's writes here. `Ok` means that the target was verified.
//! Migration::new("migration", source, target).finish()?;
//! running.join().expect("it does not panic")?;
//! # Ok(())
//! # }
//! ```

#![cfg_attr(not(feature = "mongodb"), allow(dead_code))]

mod state;

cfg_select! {
    feature = "mongodb" => {
        mod abort;
        mod attempt;
        mod cluster_snapshot;
        mod collection_record;
        mod comparer;
        pub(crate) mod compatibility;
        mod context;
        mod control;
        mod cutover;
        mod driver;
        pub(crate) mod error;
        mod finished;
        mod grants;
        pub(crate) mod index_build;
        mod initial_sync;
        pub(crate) mod integrity;
        mod late_writes;
        mod manifest;
        mod migration;
        pub(crate) mod ownership;
        mod parallel_plan;
        pub(crate) mod preflight;
        mod presharded;
        pub(crate) mod privileges;
        mod progress;
        mod quiescence;
        mod recopy;
        mod remote;
        mod repair;
        mod replication;
        mod reverse;
        pub(crate) mod schema_sync;
        mod settings;
        pub(crate) mod sharding;
        pub(crate) mod snapshot;
        pub(crate) mod source_catalog;
        pub(crate) mod spool_reader;
        mod status;
        pub(crate) mod users;
        mod verify;
        mod watchdog;
        mod write_block;

        pub use comparer::Comparer;
        pub use error::MigrateError;
        pub use migration::Migration;
        pub use preflight::Summary;
        pub use progress::{Monitor, Progress};
        pub use status::Status;

        pub use crate::compare::report::{Comparison, Difference, DifferenceKind};
    }
    _ => {}
}

pub use state::Stage;

pub use crate::mongo::error::Side;
