//! Diagnosing why a live cursor returns no entries.

use std::time::{Duration, Instant};

use bson::Timestamp;

use crate::Result;
use crate::mongo::member::Member;

const CHECK_INTERVAL: Duration = Duration::from_secs(3);

/// A period without entries.
pub(super) struct Stall {
    pub started_at: Instant,
    /// `None` while the replica set is merely idle.
    pub cause: Option<&'static str>,
    last_check: Instant,
    /// The member's commit point at the last check, if it had later entries.
    uncommitted_after: Option<Timestamp>,
}

impl Stall {
    pub fn new() -> Stall {
        Stall {
            started_at: Instant::now(),
            cause: None,
            last_check: Instant::now(),
            uncommitted_after: None,
        }
    }

    /// Reads the state of `member`, at most once in `CHECK_INTERVAL`.
    pub async fn update_cause(&mut self, member: &Member) -> Result<()> {
        if self.last_check.elapsed() < CHECK_INTERVAL {
            return Ok(());
        }
        let hello = member.run_hello().await?;
        let uncommitted_after = hello.uncommitted_after();
        self.cause = if hello.primary_address().is_none() {
            Some(
                "the member knows of no primary: restore a majority of the members, or the \
                 network between them",
            )
        } else if uncommitted_after.is_some() && uncommitted_after == self.uncommitted_after {
            Some(
                "no majority has confirmed the member's newest entries: restore the members \
                 that are down or behind",
            )
        } else {
            None
        };
        (self.last_check, self.uncommitted_after) = (Instant::now(), uncommitted_after);
        Ok(())
    }
}
