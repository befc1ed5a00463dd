//! The planners' only access to the target.

use super::spec::{Catalog, Collection};
use crate::mongo::error::CommandResult;
use crate::oplog::namespace::{OnTarget, TargetNamespace};

pub(crate) trait CatalogReader {
    /// The collection or view `namespace`, with finished and unfinished indexes in `indexes`.
    fn read_collection(&mut self, namespace: &TargetNamespace)
    -> CommandResult<Option<Collection>>;

    /// Every collection and view of `database`, without indexes.
    fn read_database(&mut self, database: &str) -> CommandResult<Catalog<OnTarget>>;
}
