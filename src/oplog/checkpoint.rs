//! What a persister remembers across restarts.

use std::fmt;

use bson::{Bson, Document, Timestamp, doc};

use crate::format::timestamp::{ts_from_bits, ts_to_bits};
use crate::{BoxError, Error, OpTime};

/// Where new entries go, and whether the consumer gets any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    /// The copy is running: entries go to the spool, and none is delivered.
    #[default]
    StoreDiskNoApply,
    /// The copy has finished: entries go to the spool, and are delivered from it.
    StoreDiskApply,
    /// The consumer has caught up: entries go to a queue in memory.
    StoreMemoryApply,
}

impl Stage {
    pub(crate) const ALL: [Stage; 3] = [
        Stage::StoreDiskNoApply,
        Stage::StoreDiskApply,
        Stage::StoreMemoryApply,
    ];

    /// The name that MongoShake gives it, such as `store disk and no apply`.
    pub fn as_str(self) -> &'static str {
        match self {
            Stage::StoreDiskNoApply => "store disk and no apply",
            Stage::StoreDiskApply => "store disk and apply",
            Stage::StoreMemoryApply => "store memory and apply",
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl serde::Serialize for Stage {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// A persister's stored state, under MongoShake's field names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The entry after which a restart reads: everything up to it is applied. It is the last
    /// acknowledged entry, unless `applied` is set.
    pub ckpt: Option<OpTime>,
    /// The last acknowledged entry, if transactions were open there. Everything else up to it is
    /// applied, and `ckpt` is the entry before the oldest of them.
    pub applied: Option<Timestamp>,
    /// The first record of the spool that is still needed. A spool that has advanced further shows
    /// this checkpoint to be out of date.
    pub spool_read_seq: Option<u64>,
    /// The spool's folder, until the spool is deleted.
    pub oplog_disk_queue: Option<String>,
    /// The last spooled timestamp, from the hand-over on; `None` if nothing was spooled.
    pub oplog_disk_queue_apply_finish_ts: Option<Timestamp>,
    /// The stage that had been reached.
    pub stage: Stage,
}

pub(crate) const APPLIED: &str = "applied";
pub(crate) const READ_SEQ: &str = "spool_read_seq";
const QUEUE: &str = "oplog_disk_queue";
const FINISH_TS: &str = "oplog_disk_queue_apply_finish_ts";

impl Checkpoint {
    /// The form in which to store it. Timestamps are the integers `T << 32 | I`, with 0 for none.
    pub fn to_document(&self) -> Document {
        let integer = |ts: Option<Timestamp>| ts.map_or(0, ts_to_bits).cast_signed();
        let mut document = doc! {
            "ckpt": integer(self.ckpt.map(|time| time.ts)),
            "term": self.ckpt.and_then(|time| time.term),
            QUEUE: self.oplog_disk_queue.as_deref().unwrap_or_default(),
            FINISH_TS: integer(self.oplog_disk_queue_apply_finish_ts),
            "stage": self.stage.as_str(),
        };
        // A store that merges documents may keep an old value of these. By then `ckpt` has passed
        // the first, and the spool of the second is gone.
        if self.applied.is_some() {
            document.insert(APPLIED, integer(self.applied));
        }
        if let Some(seq) = self.spool_read_seq {
            document.insert(READ_SEQ, seq.cast_signed());
        }
        document
    }

    /// Reads what [`Checkpoint::to_document`] or MongoShake wrote. Other fields are ignored.
    ///
    /// # Errors
    ///
    /// If `ckpt` is missing, or a field has the wrong type.
    pub fn from_document(document: &Document) -> Result<Checkpoint, BoxError> {
        let wrong = |key: &str| {
            let reason = format!("the checkpoint's {key} is not valid");
            BoxError::from(Error::CannotResume { reason })
        };
        let get = |key| document.get(key).filter(|value| **value != Bson::Null);
        let integer = |key| match get(key) {
            None => Ok(None),
            Some(&Bson::Int32(value)) => Ok(Some(i64::from(value))),
            Some(&Bson::Int64(value)) => Ok(Some(value)),
            Some(&Bson::Timestamp(ts)) => Ok(Some(ts_to_bits(ts).cast_signed())),
            Some(_) => Err(wrong(key)),
        };
        // MongoShake, which stores no stage, may also write 1 where it has no timestamp.
        let none_up_to = u64::from(get("stage").is_none());
        let timestamp = |value: i64| {
            Some(value.cast_unsigned())
                .filter(|&bits| bits > none_up_to)
                .map(ts_from_bits)
        };
        let text = |key| {
            get(key)
                .map(|value| value.as_str().ok_or_else(|| wrong(key)))
                .transpose()
        };

        let (ts, term) = (
            integer("ckpt")?.ok_or_else(|| wrong("ckpt"))?,
            integer("term")?,
        );
        let ckpt = timestamp(ts).map(|ts| OpTime { ts, term });
        let queue = text(QUEUE)?.filter(|name| !name.is_empty());
        let finish_ts = integer(FINISH_TS)?.and_then(timestamp);
        let applied = integer(APPLIED)?.and_then(timestamp);
        let read_seq = integer(READ_SEQ)?.map(u64::try_from).transpose();
        let read_seq = read_seq.map_err(|_| wrong(READ_SEQ))?;
        let stage = match text("stage")? {
            Some(name) => Stage::ALL
                .into_iter()
                .find(|stage| stage.as_str() == name)
                .ok_or_else(|| wrong("stage"))?,
            None if finish_ts.is_some() || (queue.is_none() && ckpt.is_some()) => {
                Stage::StoreMemoryApply
            }
            None => Stage::StoreDiskNoApply,
        };
        Ok(Checkpoint {
            ckpt,
            applied: applied.filter(|&applied| ckpt.is_some_and(|ckpt| ckpt.ts < applied)),
            spool_read_seq: read_seq.filter(|_| queue.is_some()),
            oplog_disk_queue: queue.map(String::from),
            oplog_disk_queue_apply_finish_ts: finish_ts,
            stage,
        })
    }

    pub(crate) fn ts(&self) -> Option<Timestamp> {
        self.ckpt.map(|time| time.ts)
    }

    /// The last entry that was acknowledged.
    pub(crate) fn acknowledged(&self) -> Option<Timestamp> {
        self.applied.or(self.ts())
    }

    /// Whether the spool takes no more entries, and all of them are applied.
    pub(crate) fn disk_replay_is_finished(&self) -> bool {
        self.stage == Stage::StoreMemoryApply && self.ts() >= self.oplog_disk_queue_apply_finish_ts
    }
}

/// Where a persister keeps its [`Checkpoint`]. Keep all of [`Checkpoint::to_document`].
///
/// A failure counts as retryable, unless it is an [`Error`] of this crate that says otherwise.
pub trait CheckpointStore: Send + 'static {
    /// The last checkpoint stored, or `None` if there has been none. No crash may take back what
    /// this returns, since the persister deletes entries on the strength of it.
    fn load(&mut self) -> Result<Option<Checkpoint>, BoxError>;

    /// Replaces the checkpoint, atomically and durably. After an error, either the old or the new
    /// one may be stored.
    fn store(&mut self, checkpoint: &Checkpoint) -> Result<(), BoxError>;
}
