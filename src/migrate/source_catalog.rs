//! Reading the catalog of either kind of source as it was at one recent entry.

use super::cluster_snapshot::take_cluster_snapshot;
use super::error::Result;
use super::snapshot::{CatalogSnapshot, take_snapshot};
use super::spool_reader::SpoolReader;
use crate::mongo::session::Session;
use crate::oplog::mapping::NamespaceMapper;
use crate::source::deployment::Source;

/// `reader` is on the spool into which `oplog` is being captured. The snapshot has the times of the
/// DDL from its position on.
pub(crate) fn read_catalog(
    reader: SpoolReader,
    source: &mut Session,
    oplog: &Source,
    mapper: &NamespaceMapper,
) -> Result<CatalogSnapshot> {
    match source.client.is_sharded {
        true => take_cluster_snapshot(reader, source, oplog, mapper),
        false => take_snapshot(reader, source, oplog, mapper),
    }
}
