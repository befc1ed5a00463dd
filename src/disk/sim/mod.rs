//! A simulated disk for tests and fuzzing, on which a seed replays exactly.
//!
//! A power loss keeps what was synced, and any subset of the other sector writes, changes of
//! length and directory operations. Any call can fail, the disk can fill up, descriptors can run
//! out, and a directory can be moved or removed while it is open.
#![cfg_attr(not(test), allow(dead_code))]

mod control;
mod inode;
mod machine;
mod process;

pub(crate) use control::{Files, Sim};
pub(crate) use machine::Fault;
