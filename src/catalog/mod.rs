//! Definitions of collections, views and indexes as raw BSON: reading, comparing and changing them.

#![cfg_attr(not(feature = "mongodb"), allow(dead_code))]

pub(crate) mod command;
pub(crate) mod commands;
pub(crate) mod diff;
pub(crate) mod reader;
pub(crate) mod spec;

cfg_select! {
    feature = "mongodb" => {
        mod executor;
        pub(crate) mod listing;
        pub(crate) mod shards;
    }
    _ => {}
}
