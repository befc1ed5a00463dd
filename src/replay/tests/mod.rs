//! Unit and property tests of the stages and planners that do no I/O.

mod coalescer;
mod ddl_planner;
mod fake_target;
mod pipeline;
mod runs;
mod shard_ddl;
