//! Runs the server, and the releases of `nats-server` that `.ci/audit-server` installs, as processes on loopback.

mod access;
mod batches;
mod conflicts;
mod forwarding;
mod harness;
mod http;
mod idempotency;
mod kills;
mod load_balancer;
mod losses;
mod ndjson;
mod tenant_subjects;
