//! The `oplog-spool` command, as an operator runs it.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod damage;
mod dead_letters;
mod directories;
mod events;
mod following;
mod habits;
mod live;
mod looking;
mod managing;
mod namespaces;
mod ranges;
mod repairing;
mod summary;
mod support;
mod times;
mod transactions;
