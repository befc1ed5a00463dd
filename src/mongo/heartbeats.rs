//! Explaining a server selection timeout from the driver's last heartbeats.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use mongodb::error::{Error as DriverError, ErrorKind};
use mongodb::event::EventHandler;
use mongodb::event::sdam::SdamEvent;
use parking_lot::Mutex;

use super::driver_error::{permanent_error, transient_error};
use super::member::Hello;
use crate::Error;

/// That of MongoDB 4.4.
const MIN_WIRE_VERSION: i32 = 9;

/// The last heartbeat of each address.
#[derive(Clone, Default)]
pub(super) struct Heartbeats(Arc<Mutex<BTreeMap<String, Result<Hello, DriverError>>>>);

impl Heartbeats {
    pub fn create_event_handler(&self) -> EventHandler<SdamEvent> {
        let heartbeats = self.0.clone();
        EventHandler::callback(move |event| {
            let mut heartbeats = heartbeats.lock();
            match event {
                SdamEvent::ServerHeartbeatSucceeded(beat) => {
                    heartbeats.insert(beat.server_address.to_string(), Ok(Hello(beat.reply)));
                }
                SdamEvent::ServerHeartbeatFailed(beat) => {
                    heartbeats.insert(beat.server_address.to_string(), Err(beat.failure));
                }
                // An address that the driver no longer monitors explains a failure to find the primary,
                // but would be stale in any outage after that.
                SdamEvent::TopologyDescriptionChanged(change)
                    if change.new_description.has_writable_server() =>
                {
                    let monitored = change.new_description.servers();
                    let monitored: Vec<_> = monitored.keys().map(ToString::to_string).collect();
                    heartbeats.retain(|address, _| monitored.contains(address));
                }
                _ => {}
            }
        })
    }

    /// `seeds` and `expected_set` are the URI's hosts and its `replicaSet`.
    pub fn explain_selection_failure(&self, seeds: &str, expected_set: Option<&str>) -> Error {
        let heartbeats = self.0.lock();
        let (mut answered, mut failed) = (Vec::new(), Vec::new());
        for (address, result) in heartbeats.iter() {
            match result {
                Ok(hello) => answered.push((address.as_str(), hello)),
                Err(error) => failed.push((address.as_str(), error)),
            }
        }
        if answered.is_empty() {
            return explain_no_answer(seeds, &failed);
        }
        explain_wrong_server(&answered, expected_set)
            .unwrap_or_else(|| explain_no_suitable_member(&answered, &failed))
    }
}

/// The driver rejects an old server at once, which can be before it has reported the heartbeat.
/// `message` is that of its server selection error.
pub(super) fn explain_incompatibility(message: &str) -> Option<Error> {
    let (address, rest) = message
        .strip_prefix("Server at ")?
        .split_once(" reports wire version ")?;
    let wire_version: i32 = rest.split_once(',')?.0.parse().ok()?;
    (wire_version < MIN_WIRE_VERSION).then(|| reject_old_server(address))
}

fn reject_old_server(address: &str) -> Error {
    permanent_error(format!(
        "{address} is older than MongoDB 4.4, the oldest version supported: upgrade it"
    ))
}

fn explain_no_answer(seeds: &str, failed: &[(&str, &DriverError)]) -> Error {
    let advice = "check the address, that the server is running, and whether it needs tls=true";
    if failed.is_empty() {
        return transient_error(format!("{seeds} did not answer: {advice}"));
    }
    let failures = list_failures(failed);
    if failed.iter().all(|(_, error)| is_bad_certificate(error)) {
        return permanent_error(format!(
            "cannot trust {failures}: name its CA with tlsCAFile or add it to the system's \
             store, and use a host name that its certificate has"
        ));
    }
    transient_error(format!("cannot reach {failures}: {advice}"))
}

fn explain_wrong_server(answered: &[(&str, &Hello)], expected_set: Option<&str>) -> Option<Error> {
    for (address, hello) in answered {
        if hello.wire_version() < MIN_WIRE_VERSION {
            return Some(reject_old_server(address));
        }
    }
    let expected = expected_set?;
    for (_, hello) in answered {
        if hello.replica_set() == Some(expected) || hello.awaits_configuration() {
            return None;
        }
    }
    let (address, hello) = answered.first()?;
    let actual = match hello.replica_set() {
        Some(name) => format!("is a member of {name:?}"),
        None => "is not a member of a replica set".into(),
    };
    Some(permanent_error(format!(
        "the URI has replicaSet={expected:?}, but {address} {actual}: correct the name or the address"
    )))
}

fn explain_no_suitable_member(
    answered: &[(&str, &Hello)],
    failed: &[(&str, &DriverError)],
) -> Error {
    let unreachable = match failed {
        [] => String::new(),
        _ => format!("; cannot reach {}", list_failures(failed)),
    };
    let has_answered = |name: &str| answered.iter().any(|(address, _)| *address == name);
    let mut has_primary = false;
    for (address, hello) in answered {
        let Some(primary) = hello.primary_address() else {
            continue;
        };
        if !has_answered(&primary.to_string()) {
            return transient_error(format!(
                "{address} answers, but gives its primary as {primary}, which does not\
                 {unreachable}. If the members' own addresses cannot be reached from here, as \
                 through a tunnel or outside a container, name one host and add \
                 directConnection=true"
            ));
        }
        has_primary = true;
    }
    if has_primary {
        return transient_error(format!(
            "no member suits the URI's readPreference at present{unreachable}"
        ));
    }
    transient_error(format!(
        "the replica set has no primary{unreachable}. It needs to be initiated, and to have a \
         majority of its members running"
    ))
}

fn list_failures(failed: &[(&str, &DriverError)]) -> String {
    let describe = |(address, error): &(&str, &DriverError)| match &*error.kind {
        ErrorKind::Io(cause) => format!("{address} ({cause})"),
        kind => format!("{address} ({kind})"),
    };
    failed.iter().map(describe).collect::<Vec<_>>().join(", ")
}

fn is_bad_certificate(error: &DriverError) -> bool {
    let ErrorKind::Io(cause) = &*error.kind else {
        return false;
    };
    cause.kind() == io::ErrorKind::InvalidData && cause.to_string().contains("peer certificate")
}
