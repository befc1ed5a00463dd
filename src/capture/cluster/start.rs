//! Starting or resuming a cluster's merged oplog, and resolving its end.

use std::sync::Arc;

use bson::Timestamp;

use super::directory::ClusterManifest;
use crate::capture::error::{CaptureError, Result};
use crate::capture::progress::Monitor;
use crate::capture::range::{
    Bounds, Until, check_can_start, check_order, explain_late_start, retry_request,
};
use crate::catalog::shards::check_no_clone;
use crate::format::timestamp::{decrement_ts, ts_to_bits};
use crate::oplog::merge::merger::Merger;
use crate::source::cluster::Cluster;
use crate::source::deployment::{Deployment, Source};
use crate::source::oplog::Oplog;
use crate::{Error, NamespaceFilter, Spool};

/// Returns a merger that continues `spool`, and the end. An empty spool gets its first entry.
pub(super) fn open_merged_oplog(
    cluster: &Arc<Cluster>,
    spool: &Spool,
    (from, until): Bounds,
    monitor: &Monitor,
) -> Result<(Merger, Option<Timestamp>)> {
    let source = Source(Deployment::Cluster(cluster.clone()));
    let cluster_id = retry_request(monitor, || Ok(cluster.read_id()?))?;
    let manifest = match (
        ClusterManifest::read(spool.dir())?,
        spool.last_write_data()?,
    ) {
        (Some(manifest), _) if manifest.cluster_id == cluster_id => manifest,
        (None, None) => {
            check_can_start((from, until))?;
            let start = retry_request(monitor, || choose_start(&source, cluster, from))?;
            if let Some(Until::At(end)) = until {
                check_order(start, end)?;
            }
            let manifest = ClusterManifest { cluster_id, start };
            manifest.store(spool.dir()).map(|()| manifest)?
        }
        _ => return Err(explain_other_source()),
    };
    if let Some(from) = from.filter(|&it| it < manifest.start && ts_to_bits(it) != 0) {
        return Err(explain_late_start(from, manifest.start));
    }
    if spool.last_write_data()?.is_none() {
        spool.put(&Merger::build_first_entry(decrement_ts(manifest.start)))?;
    }
    let last_entry = spool.last_write_data()?.expect("it has an entry");
    let merger = Merger::resume_after(&last_entry).ok_or_else(explain_other_source)?;
    let end = match until {
        Some(Until::Now) => Some(retry_request(monitor, || {
            Ok(source.find_newest_op_time()?.ts)
        })?),
        Some(Until::At(end)) => Some(end),
        None => None,
    };
    Ok((merger, end))
}

fn explain_other_source() -> CaptureError {
    let reason = "the spool holds the oplog of another deployment than this cluster: correct the URI, or choose a new directory".into();
    Error::CannotResume { reason }.into()
}

fn choose_start(
    source: &Source,
    cluster: &Cluster,
    from: Option<Timestamp>,
) -> crate::Result<Timestamp> {
    let errors = cluster.find_problems(|_| Ok(()))?;
    if !errors.is_empty() {
        let retryable = errors.iter().all(|it| it.is_transient);
        let reason = Vec::from_iter(errors.into_iter().map(|it| it.reason)).join("; and ");
        return Err(Error::Mongo { reason, retryable });
    }
    match from {
        None => {
            // A `movePrimary` that is running at that time shows in one of the two checks.
            let (mut session, filter) = (cluster.start_session()?, NamespaceFilter::new());
            check_no_clone(&mut session, &filter)?;
            let ts = cluster.read_time()?.ts;
            check_no_clone(&mut session, &filter)?;
            Ok(ts)
        }
        Some(ts) if ts_to_bits(ts) != 0 => Ok(ts),
        // The oldest time from which no shard lacks an entry.
        Some(_) => {
            let oldest = source.query_oplogs(Oplog::find_oldest)?;
            let truncated = oldest
                .iter()
                .filter(|it| it.is_truncated)
                .map(|it| it.ts)
                .max();
            Ok(truncated
                .or(oldest.iter().map(|it| it.ts).min())
                .expect("there is a shard"))
        }
    }
}
