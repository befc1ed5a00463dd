//! The error of applying entries to the target.

use bson::Timestamp;

use crate::error::Error;
use crate::format::timestamp::ShowTs;
use crate::mongo::error::{CommandError, Side};
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::position::EntryId;

/// Why a replay stopped. The stored position is always valid, so a later run resumes from it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The target cannot be reached, or rejects a request that concerns no single entry.
    #[error("the target: {0}")]
    Target(Error),

    /// The target's user lacks a privilege.
    #[error(
        "the target: {}{reason}: its user needs {}",
        entry.map(|entry| format!("cannot apply {entry}: ")).unwrap_or_default(),
        Side::Target.required_roles()
    )]
    Unauthorized {
        /// The entry that needs it, if any does.
        entry: Option<EntryId>,
        /// The command and its namespace.
        reason: String,
    },

    /// The target is a standalone server.
    #[error(
        "the target is a standalone server, which has no transactions, so a replay could not resume \
         exactly after a failure: start it with --replSet, as a replica set of one member"
    )]
    Standalone,

    /// The target is a member of a shard, or of a config server.
    #[error(
        "the target is a member of the shard {shard:?}, so its cluster would not route to what is \
         written there: connect to a mongos"
    )]
    ShardMember {
        /// The shard's name.
        shard: String,
    },

    /// The target wrote the entries itself, or is a copy of the files of the deployment that did.
    /// See [`ReplayOptions::target_is_snapshot`](crate::replay::ReplayOptions::target_is_snapshot).
    #[error(
        "the target is the source of these entries, or a snapshot of it: {evidence}. A replay into \
         the source would undo its later writes"
    )]
    TargetIsSource {
        /// What the two have in common.
        evidence: String,
    },

    /// The filter includes a namespace that neither the spool nor the target has.
    #[error("the filter --ns {name:?} matches nothing in the spool or on the target")]
    UnmatchedFilter {
        /// The database, or the collection's full name.
        name: String,
    },

    /// A rename can have no effect.
    #[error("{reason}")]
    UnmatchedRename {
        /// The rule, and why.
        reason: String,
    },

    /// The range ends between the commit of a prepared transaction and the entry that records it.
    #[error(
        "the range ends inside the prepared transaction from {first}, so another shard may have \
         applied its part: {reason}"
    )]
    SplitTransaction {
        /// The transaction's first entry.
        first: EntryId,
        /// When it committed, and what to do.
        reason: String,
    },

    /// The entries write to a collection that they neither create nor drop, and the copy lacks it.
    #[error(
        "the entries write to {collection:?}, which the target lacks: restore the dump first, or \
         exclude that collection"
    )]
    MissingCollection {
        /// Its full name.
        collection: String,
    },

    /// An entry cannot be applied. Every earlier one has been.
    #[error("cannot apply {entry} to the target: {reason}")]
    Entry {
        /// The entry.
        entry: EntryId,
        /// The cause.
        reason: String,
    },

    /// An entry creates a collection or a view whose name the target uses for another. Every earlier
    /// entry has been applied.
    #[error("cannot apply {entry}: the target has {name:?} already")]
    NameTaken {
        /// The entry.
        entry: EntryId,
        /// The full name.
        name: String,
    },

    /// A document that was pushed is not an oplog entry.
    #[error("{} is not an oplog entry: {reason}", seq.map_or("a document".into(), |seq| format!("record {seq}")))]
    NotAnEntry {
        /// Its sequence number, if it came as a spool's record.
        seq: Option<u64>,
        /// What it lacks.
        reason: &'static str,
    },

    /// The entries or the options conflict with the stored position.
    #[error("cannot resume from the position on the target: {reason}")]
    CannotResume {
        /// The conflict.
        reason: String,
    },

    /// The entries ended before the time that was given as the end of the target's copy.
    #[error(
        "the entries end before {}, when the copy ended, so the target is not yet consistent: \
         capture up to that time, and replay again",
        ShowTs(*.copy_ended)
    )]
    NotConsistent {
        /// That time.
        copy_ended: Timestamp,
    },

    /// The target's copy has a TTL index that its server is acting on.
    #[error(
        "the target's {collection:?} has a TTL that may already have deleted documents which later \
         entries renew or keep: start the target with --setParameter ttlMonitorEnabled=false, let its user \
         read that with getParameter, and copy that collection again"
    )]
    MayHaveExpired {
        /// Its full name.
        collection: String,
    },

    /// Another replayer of the same source has started on this target.
    #[error(
        "another replayer has taken over this source's position on the target, so this one stops"
    )]
    TakenOver,

    /// The spool cannot be read.
    #[error(transparent)]
    Spool(Error),

    /// The selected range is not in the spool, or does not fit the target.
    #[error("{reason}")]
    InvalidRange {
        /// The cause, and how to correct it.
        reason: String,
    },

    /// An earlier call has returned the error that stopped this replayer.
    #[error("the replayer has stopped")]
    Stopped,
}

pub(crate) type Result<T, E = ReplayError> = std::result::Result<T, E>;

impl ReplayError {
    /// Whether the same replay may succeed later, with nothing changed.
    pub fn is_retryable(&self) -> bool {
        matches!(self, ReplayError::Target(error) if error.is_retryable())
    }

    /// Whether the URI, the password or the roles are wrong, so that a supervisor should not
    /// restart the replay.
    pub fn is_misconfiguration(&self) -> bool {
        matches!(
            self,
            ReplayError::Unauthorized { .. }
                | ReplayError::Target(Error::Mongo {
                    retryable: false,
                    ..
                })
        )
    }

    pub(crate) fn invalid_entry(entry: EntryId, reason: impl Into<String>) -> ReplayError {
        let reason = reason.into();
        ReplayError::Entry { entry, reason }
    }

    pub(crate) fn name_taken(entry: EntryId, namespace: &TargetNamespace) -> ReplayError {
        let name = namespace.as_str().into();
        ReplayError::NameTaken { entry, name }
    }

    pub(crate) fn missing_collection(namespace: &TargetNamespace) -> ReplayError {
        let collection = namespace.as_str().into();
        ReplayError::MissingCollection { collection }
    }

    pub(crate) fn may_have_expired(namespace: &TargetNamespace) -> ReplayError {
        let collection = namespace.as_str().into();
        ReplayError::MayHaveExpired { collection }
    }

    pub(crate) fn invalid_state(cause: impl std::fmt::Display) -> ReplayError {
        let reason = format!("the state that the target stores cannot be read: {cause}");
        ReplayError::CannotResume { reason }
    }

    /// Attributes a permanent rejection by the target to `entry`.
    pub(crate) fn with_entry(mut self, entry: EntryId) -> ReplayError {
        match &mut self {
            ReplayError::Target(Error::Mongo { reason, retryable }) if !*retryable => {
                return ReplayError::invalid_entry(entry, reason.as_str());
            }
            ReplayError::Unauthorized { entry: cause, .. } => _ = cause.get_or_insert(entry),
            _ => {}
        }
        self
    }
}

impl From<Error> for ReplayError {
    fn from(error: Error) -> ReplayError {
        ReplayError::Target(error)
    }
}

#[doc(hidden)]
impl From<CommandError> for ReplayError {
    fn from(error: CommandError) -> ReplayError {
        match error.describe_missing_privilege() {
            Some(reason) => ReplayError::Unauthorized {
                entry: None,
                reason,
            },
            None => ReplayError::Target(error.into()),
        }
    }
}
