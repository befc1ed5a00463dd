//! Tests against real MongoDB servers, which they start on loopback. Run them with `.ci/mongodb`.

mod backup;
mod capture;
mod checkpoint_store;
mod cluster;
mod connection;
mod migrate;
mod oracle;
mod outages;
mod process;
mod replay;
mod resume;
mod server;
mod sharded;
mod start_position;
mod transactions;
mod upgrade;
mod wire_protocol;
