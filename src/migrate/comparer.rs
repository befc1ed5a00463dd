//! The public entry point of a comparison.

use std::fmt;

use super::error::Result;
use crate::compare::deployments::{ProgressCallback, compare_deployments};
use crate::compare::report::Comparison;
use crate::mongo::error::Side;
use crate::mongo::session::Session;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::{NamespaceFilter, NamespaceRenames};

/// Compares the documents, options, indexes and views of two deployments, once writes have stopped.
///
/// It only reads, blocks no writes, and holds a few replies at a time. Either side may be a replica
/// set, a sharded cluster or a standalone server.
#[must_use]
pub struct Comparer {
    source_uri: String,
    target_uri: String,
    mapper: NamespaceMapper,
    report: Box<ProgressCallback>,
}

impl Comparer {
    /// Nothing happens until it is run. No error quotes a URI's password.
    pub fn new(source_uri: &str, target_uri: &str) -> Comparer {
        Comparer {
            source_uri: source_uri.into(),
            target_uri: target_uri.into(),
            mapper: NamespaceMapper::default(),
            report: Box::new(|_, _| {}),
        }
    }

    /// Compares only what `filter` takes.
    pub fn filter(mut self, filter: NamespaceFilter) -> Comparer {
        self.mapper.filter = filter;
        self
    }

    /// Compares each renamed database or collection of the source with its new name on the target.
    pub fn renames(mut self, renames: NamespaceRenames) -> Comparer {
        self.mapper.renames = renames;
        self
    }

    /// Has it call `report`, from any of its threads, with the bytes that it has just compared and
    /// an estimate of the total.
    pub fn on_progress(mut self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Comparer {
        self.report = Box::new(report);
        self
    }

    /// # Errors
    ///
    /// [`MigrateError::Server`](super::MigrateError::Server) if a side cannot be read or is a member
    /// of a shard, if the two are one deployment, or if the filter takes nothing on either.
    pub fn run(&self) -> Result<Comparison> {
        let source = Session::connect(Side::Source, &self.source_uri, Default::default())?;
        let target = Session::connect(Side::Target, &self.target_uri, Default::default())?;
        Ok(compare_deployments(
            source,
            target,
            &self.mapper,
            &*self.report,
        )?)
    }
}

impl fmt::Debug for Comparer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Comparer");
        fields
            .field("filter", &self.mapper.filter)
            .finish_non_exhaustive()
    }
}
