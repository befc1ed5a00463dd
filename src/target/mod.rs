//! The target: the state that a replay stores there, and the commands that change its data.

#![cfg_attr(not(feature = "mongodb"), allow(dead_code))]

pub(crate) mod balancing;
pub(crate) mod capped;
pub(crate) mod catalog;
pub(crate) mod checkpoint;
pub(crate) mod error;
pub(crate) mod marks;
pub(crate) mod metadata;
pub(crate) mod reservation;
pub(crate) mod state_collection;
pub(crate) mod ttl;
pub(crate) mod writer;

cfg_select! {
    feature = "mongodb" => {
        mod placeholder;
        pub(crate) mod state;
    }
    _ => {}
}

#[cfg(test)]
mod tests;
