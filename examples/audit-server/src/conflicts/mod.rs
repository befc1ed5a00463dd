//! Detecting that two instances write for one tenant, off the request path.
//!
//! Each second, an instance publishes a summary of what it has delivered to the activity stream: a
//! [`span::Span`] for each tenant. It then compares that summary with the earlier ones of other instances.
//! The stream orders the summaries, so each pair is compared by its later publisher, and nothing but the
//! current summary is kept in memory. A backlog is compared in the same way, without being published.

mod activity;
mod backlog;
mod monitor;
mod reporter;
mod span;
mod tracker;

pub use monitor::Monitor;
pub use tracker::Tracker;
