//! Comparing documents and definitions, and whole deployments that take no writes.

mod activity;
pub(crate) mod changes;
pub(crate) mod deployments;
pub(crate) mod documents;
pub(crate) mod expiry;
pub(crate) mod report;
pub(crate) mod schema;
