//! The MongoDB client: connections, sessions, errors and retries.

#![cfg_attr(not(feature = "mongodb"), allow(dead_code))]

pub(crate) mod error;
pub(crate) mod load_limits;
pub(crate) mod query;
pub(crate) mod retry;

cfg_select! {
    feature = "mongodb" => {
        pub(crate) mod change_stream;
        pub(crate) mod checkpoint_store;
        pub(crate) mod client;
        pub(crate) mod cluster_time;
        pub(crate) mod driver_error;
        mod heartbeats;
        pub(crate) mod member;
        pub(crate) mod probes;
        pub(crate) mod runtime;
        pub(crate) mod session;
        pub(crate) mod topology;
        mod uri;
        pub(crate) mod workers;
    }
    _ => {}
}
