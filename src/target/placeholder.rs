//! Creating the placeholder of a [`Reservation`] on the target.

use super::reservation::{Reservation, is_placeholder};
use super::state_collection::StateCollection;
use crate::catalog::listing::{find_collection, is_collection_empty};
use crate::catalog::spec::{Collection, check_has_buckets};
use crate::mongo::error::CommandResult;
use crate::mongo::session::Session;

impl Reservation {
    /// Returns the placeholder, which an earlier attempt may have created, or `None` if another
    /// client has taken the name.
    pub fn create_placeholder(
        &self,
        session: &mut Session,
        state: &StateCollection,
    ) -> CommandResult<Option<Collection>> {
        let (name, adjustments) = (&self.placeholder, &self.create_commands[1..]);
        self.create_commands[0].execute(session)?;
        let Some(found) = find_collection(session, name)? else {
            let logical = name.to_logical();
            if let Some(other) = find_collection(session, &logical)?.filter(|it| !it.is_view()) {
                check_has_buckets(&logical, &other.options)
                    .map_err(|it| session.side.permanent_error(it))?;
            }
            return Ok(None);
        };
        let is_owned = if self.has_marker {
            is_placeholder(state, name, &found)
        } else {
            is_collection_empty(session, name)?
        };
        if !is_owned || adjustments.is_empty() {
            return Ok(is_owned.then_some(found));
        }
        for command in adjustments {
            command.execute(session)?;
        }
        // `convertToCapped` assigns a new UUID.
        Ok(find_collection(session, name)?.or(Some(found)))
    }
}
