//! The `ingest` file, which holds an ingest directory's ID and shard count, and its shards' names.

use super::{Flaw, VERSION, seal, unseal_versioned};

const MAGIC: [u8; 8] = *b"OPSPLING";
pub(crate) const FILE: &str = "ingest";
pub(crate) const LEN: usize = 36;
/// Shard folders have three digits.
pub(crate) const MAX_SHARDS: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Manifest {
    pub instance: [u8; 16],
    pub shards: u32,
}

impl Manifest {
    pub fn encode(&self) -> [u8; LEN] {
        let mut bytes = [0; LEN];
        seal(
            &mut bytes,
            &[
                &MAGIC,
                &VERSION.to_le_bytes(),
                &self.instance,
                &self.shards.to_le_bytes(),
            ],
        );
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Manifest, Flaw> {
        let mut fields = unseal_versioned(bytes, MAGIC)?;
        let (instance, shards) = (fields.array()?, fields.u32()?);
        let is_valid = (1..=MAX_SHARDS).contains(&shards);
        is_valid
            .then_some(Manifest { instance, shards })
            .ok_or(Flaw::Contents)
    }

    /// The manifest that differs from `bytes` in one byte, if there is one. Over so few bytes, the
    /// checksum allows no more than one.
    pub fn correct(bytes: &[u8]) -> Option<Manifest> {
        let damaged: [u8; LEN] = bytes.try_into().ok()?;
        for index in 0..LEN {
            let mut candidate = damaged;
            for byte in 0..=u8::MAX {
                candidate[index] = byte;
                if let Ok(manifest) = Manifest::decode(&candidate) {
                    return Some(manifest);
                }
            }
        }
        None
    }
}

pub(crate) fn shard_name(shard: u32) -> String {
    format!("shard-{shard:03}")
}

pub(crate) fn dead_letters_name(shard: u32) -> String {
    format!("dead-letters-{shard:03}")
}

pub(crate) fn state_name(shard: u32) -> String {
    format!("state-{shard:03}")
}

/// The shard whose folder or state file is called `name`.
pub(crate) fn shard_number(name: &str) -> Option<u32> {
    let shard = name.split_once('-')?.1.parse().ok()?;
    let is_ours = name == shard_name(shard) || name == state_name(shard);
    (is_ours && shard < MAX_SHARDS).then_some(shard)
}

pub(crate) fn shard_of(tenant_id: &str, shards: u32) -> u32 {
    hash_of(tenant_id) % shards
}

/// The 32-bit FNV-1a hash of a tenant's ID.
pub(crate) fn hash_of(tenant_id: &str) -> u32 {
    let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    tenant_id.bytes().fold(0x811C_9DC5, step)
}
