//! What can happen in a spool's life.

use crate::disk::sim::Fault;
use crate::{Compression, Durability, Options};

#[derive(Clone, Copy, Debug)]
pub(super) enum Op {
    Put {
        count: u8,
        len: u8,
    },
    Read {
        records: u8,
        bytes: u16,
    },
    ReadAll,
    /// Starts a reader this far past `read_seq`.
    NewReader {
        ahead: u8,
        synced_only: bool,
    },
    UseReader {
        records: u8,
    },
    /// No further than the end.
    Advance {
        count: u8,
    },
    Sync,
    WaitSynced,
    Background {
        sync_is_due: bool,
    },
    /// Sets the options of the next open.
    Configure(Setup),
    Close,
    Delete,
    Crash(Crash),
    Schedule {
        calls: u8,
        fault: Fault,
    },
    FreeSpace(Option<u16>),
    OutOfDescriptors(bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Crash {
    Kill,
    /// A kill, after which the pages that a failed sync left are dropped.
    KillAndEvict,
    PowerLoss,
}

/// Options, as bits.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Setup(pub u8);

impl Setup {
    pub const MAPPED: Setup = Setup(0);
    pub const COMPRESSED: Setup = Setup(128);
    /// Mapped, positioned, syncing each commit, and compressed.
    #[cfg(test)]
    pub const ALL: [Setup; 4] = [Setup::MAPPED, Setup(1), Setup(3), Setup::COMPRESSED];

    pub fn each_commit(self) -> bool {
        self.0 & 3 == 3
    }

    pub fn max_bytes(self) -> Option<u64> {
        (self.0 >> 4 & 7 == 7).then_some(2500)
    }

    pub fn apply(self, options: Options) -> Options {
        let options = options
            .compression(if self.0 >= 128 {
                Compression::Lz4
            } else {
                Compression::None
            })
            .positioned_writes(self.0 & 3 == 1)
            .durability(if self.each_commit() {
                Durability::EachCommit
            } else {
                Durability::Background
            })
            .segment_size([400, 1, 1500, 6000][usize::from(self.0 >> 2 & 3)]);
        self.max_bytes()
            .into_iter()
            .fold(options, Options::max_bytes)
    }
}

impl Op {
    /// Any three bytes are an operation, so that quickcheck and the fuzzer share one generator.
    pub fn decode((choice, a, b): (u8, u8, u8)) -> Op {
        let faults = [
            Fault::Die,
            Fault::Die,
            Fault::FailOnce,
            Fault::FailOnce,
            Fault::NoSpace,
            Fault::FailForGood,
        ];
        match choice % 64 {
            // Few lengths, so that a new record often lines up with the remains of an old one.
            0..=11 => Op::Put {
                count: 1,
                len: b % 3 * 100,
            },
            12..=19 => Op::Put {
                count: a % 5,
                len: b % 3 * 100,
            },
            20 => Op::OutOfDescriptors(a % 2 == 0),
            21 => Op::Put {
                count: a % 9,
                len: b,
            },
            22..=23 => Op::Read {
                records: a % 12,
                bytes: u16::from(b) * 8,
            },
            24 => Op::ReadAll,
            25 => Op::NewReader {
                ahead: a % 8,
                synced_only: b % 2 == 1,
            },
            26..=27 => Op::UseReader { records: a % 8 },
            28..=32 => Op::Advance { count: a % 6 },
            33..=34 => Op::Advance { count: u8::MAX },
            35..=37 => Op::Sync,
            38 => Op::WaitSynced,
            39..=41 => Op::Background {
                sync_is_due: a % 2 == 1,
            },
            42..=43 => Op::Configure(Setup(a)),
            44..=45 => Op::Close,
            46 if a % 2 == 0 => Op::Delete,
            46..=48 => Op::Crash(Crash::Kill),
            49 => Op::Crash(Crash::KillAndEvict),
            50..=54 => Op::Crash(Crash::PowerLoss),
            55..=61 => Op::Schedule {
                calls: a % [3, 10, 40][usize::from(b / 8 % 3)],
                fault: faults[usize::from(b) % faults.len()],
            },
            62 => Op::FreeSpace(Some(u16::from(a % 4) * u16::from(b))),
            _ => Op::FreeSpace(None),
        }
    }
}
