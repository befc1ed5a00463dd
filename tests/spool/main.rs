//! The spool as its users see it: through the public API, on real file systems.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod asynchronous;
mod capacity;
mod compression;
mod consumers;
mod consuming;
mod damage;
mod directories;
#[cfg(target_os = "linux")]
mod file_systems;
#[cfg(unix)]
mod kills;
mod lifecycle;
mod logging;
mod payloads;
mod putting;
mod readers;
mod restarts;
mod retention;
#[cfg(unix)]
mod surroundings;
mod threads;
mod values;
mod worker;
