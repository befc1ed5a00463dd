//! Detecting writes to a deployment during a comparison, by the best means that it allows.
//!
//! A delete from a collection that has a TTL counts as the TTL's, unless it has a session.

use bson::{Timestamp, doc};

use super::changes::scan_oplog;
use super::expiry::has_ttl;
use crate::catalog::spec::Catalog;
use crate::mongo::change_stream::{CHANGE_STREAM_HISTORY_LOST, ChangeStream, increment_timestamp};
use crate::mongo::error::{CommandResult, UNAUTHORIZED};
use crate::mongo::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::namespace::{Location, Namespace, NamespaceRef};
use crate::oplog::subject::{Subject, get_text};

const HISTORY_LOST: &str = "it took more writes than its oplog holds";

/// How far a deployment had got with its writes.
#[derive(PartialEq)]
pub(super) enum WriteMark {
    Time(Timestamp),
    /// A standalone server has no oplog. It counts writes to all of its databases, but not a TTL's.
    Counters([Option<f64>; 3]),
}

impl WriteMark {
    pub fn read(session: &mut Session) -> CommandResult<WriteMark> {
        if let Some(ts) = session.read_write_time()? {
            return Ok(WriteMark::Time(ts));
        }
        let status = session.run_admin(doc! { "serverStatus": 1 })?;
        let Some(counters) = status.get_doc("opcounters") else {
            return Err(session
                .side
                .permanent_error("its serverStatus has no field `opcounters`"));
        };
        Ok(WriteMark::Counters(
            ["insert", "update", "delete"].map(|key| counters.get_number(key)),
        ))
    }
}

/// Describes a write since `mark`, if there has been one.
pub(super) fn find_write_since<L: Location>(
    session: &mut Session,
    mark: &WriteMark,
    filter: &NamespaceFilter,
    catalog: &Catalog<L>,
) -> CommandResult<Option<String>> {
    let now = WriteMark::read(session)?;
    if *mark == now {
        return Ok(None);
    }
    let (&WriteMark::Time(start), WriteMark::Time(end)) = (mark, now) else {
        return Ok(Some("it took writes".into()));
    };
    let is_expiring = |name: NamespaceRef<'_>| catalog.get(&name.into()).is_some_and(has_ttl);
    if !session.client.is_sharded {
        let mut found = None;
        let scanned = scan_oplog(session, filter, start, |_, change| {
            if !(change.may_be_expiry() && change.namespace.is_some_and(is_expiring)) {
                found = Some(change.describe());
            }
            found.is_none()
        });
        match scanned {
            Err(error) if error.has_code(&[UNAUTHORIZED]) => {}
            result => {
                return Ok(if result? {
                    found
                } else {
                    Some(HISTORY_LOST.into())
                });
            }
        }
    }
    let describe_write = |event: &[u8]| {
        let Subject::One(namespace) = Subject::parse(event) else {
            return None;
        };
        let is_expiry =
            get_text(event, b"operationType") == Some(b"delete") && is_expiring(namespace);
        let name = Namespace::<L>::from(namespace);
        (filter.selects(&name) && !is_expiry).then(|| format!("it changed {name:?}"))
    };
    match scan_change_stream(session, start, end, describe_write) {
        Err(error) if error.has_code(&[CHANGE_STREAM_HISTORY_LOST]) => {
            Ok(Some(HISTORY_LOST.into()))
        }
        result => result,
    }
}

/// The first result of `describe_write` for an event after `start`, up to at least `end`.
fn scan_change_stream(
    session: &mut Session,
    start: Timestamp,
    end: Timestamp,
    describe_write: impl Fn(&[u8]) -> Option<String>,
) -> CommandResult<Option<String>> {
    let mut stream = ChangeStream::new(None, [increment_timestamp(start), end], false);
    while let Some(batch) = stream.read_batch(session)? {
        if let Some(write) = batch.iter().find_map(&describe_write) {
            return Ok(Some(write));
        }
    }
    Ok(None)
}
