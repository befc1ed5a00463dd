//! The first part of every idempotence key.

use std::fmt;

use bson::Uuid;

/// Names one ingest directory. It is random, and a directory that is wiped or copied gets another,
/// so that no idempotence key is used twice. It shows as 32 hexadecimal digits. The default is all
/// zeros, for testing a sink.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct InstanceId(pub(super) [u8; 16]);

impl InstanceId {
    /// The idempotence key of an event, `<instance>-<shard>-<seq>`, which no other event ever has.
    pub fn key(self, shard: u32, seq: u64) -> String {
        format!("{self}-{shard}-{seq}")
    }

    pub(crate) fn from_stored(id: Uuid) -> InstanceId {
        InstanceId(id.bytes())
    }
}

impl fmt::Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
