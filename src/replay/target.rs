//! The deployment that a replay writes to.

use std::fmt;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::inventory::Inventory;
use crate::mongo::error::Side;
use crate::mongo::session::Session;
use crate::oplog::namespace::STATE_DATABASE;
use crate::oplog::position::Position;
use crate::target::error::{ReplayError, Result};
use crate::target::state::read_checkpoint;
use crate::target::state_collection::StateCollection;

/// A connection to a replica set or a sharded cluster, of MongoDB 5.0 or later.
pub struct Target {
    pub(super) session: Session,
    inventory: Option<Arc<Inventory>>,
}

impl Target {
    /// Connects, and changes nothing. It works from any thread, inside an async runtime too.
    ///
    /// # Errors
    ///
    /// [`ReplayError::Standalone`], [`ReplayError::ShardMember`], or [`ReplayError::Target`] if no
    /// server answers within the URI's `serverSelectionTimeoutMS` or accepts its credentials.
    pub fn connect(uri: &str) -> Result<Target> {
        let mut target = Target::new(Session::connect(
            Side::Target,
            uri,
            CancellationToken::new(),
        )?)?;
        match target.session.get_shard_name(STATE_DATABASE)? {
            Some(shard) => Err(ReplayError::ShardMember { shard }),
            None => Ok(target),
        }
    }

    pub(crate) fn new(session: Session) -> Result<Target> {
        if session.client.is_standalone() {
            return Err(ReplayError::Standalone);
        }
        Ok(Target {
            session,
            inventory: None,
        })
    }

    /// The target's collections as of the first call.
    pub(super) fn get_inventory(&mut self) -> Result<Arc<Inventory>> {
        if let Some(inventory) = &self.inventory {
            return Ok(inventory.clone());
        }
        let inventory = Arc::new(Inventory::read(&mut self.session)?);
        Ok(self.inventory.insert(inventory).clone())
    }

    /// The address of the server that answered first.
    pub fn name(&self) -> &str {
        &self.session.client.first_member
    }

    /// The position that is stored for `source`, if there is one. It affects no running replayer.
    pub fn position(&mut self, source: &str) -> Result<Option<Position>> {
        let checkpoint = read_checkpoint(&mut self.session, &StateCollection::Shared, source)?;
        Ok(checkpoint.map(|checkpoint| checkpoint.position))
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Target").field(&self.name()).finish()
    }
}
