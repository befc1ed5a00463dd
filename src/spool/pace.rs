//! Choosing how to write a batch, from how much the writer puts between syncs.
//!
//! Each way of writing faster touches bytes ahead of the writer. A sync then writes those to the
//! device, and a later sync writes them again. So the faster ways are for writers that put enough
//! between syncs to make that a small share.

use super::options::Options;
use crate::disk::{LARGE_PAGE, SMALLEST_PAGE};

/// A commit of this size is written at once, and not copied to go out with its group.
const LARGE_COMMIT: u64 = 32 << 10;
/// Groups of commits that are smaller than this go into zero-filled space.
const SMALL_GROUP: u64 = 64 << 10;
/// The writer may touch one byte ahead for this many that it puts between syncs.
const BYTES_FOR_EACH_AHEAD: u64 = 8;
/// Before the first sync the waste can happen only once, so more is allowed.
const BYTES_FOR_EACH_AHEAD_AT_FIRST: u64 = 2;

/// How a batch is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// Left in memory until the sync that follows, so that a group commit is one write.
    Deferred,
    Positioned,
    /// Through a map, into pages of this length that the writer makes one at a time.
    SmallPages {
        len: u64,
    },
    /// Through a map, up to `ahead` bytes of which another core prepares.
    Prefaulted {
        ahead: u64,
    },
}

impl Route {
    #[inline]
    pub fn is_prefaulted(self) -> bool {
        matches!(self, Route::Prefaulted { .. })
    }
}

pub(super) struct Pace {
    syncs_each_commit: bool,
    may_map: bool,
    bytes_since_sync: u64,
    bytes_in_last_sync: Option<u64>,
}

impl Pace {
    pub fn new(options: &Options) -> Pace {
        Pace {
            syncs_each_commit: options.syncs_each_commit(),
            may_map: !options.positioned_writes,
            bytes_since_sync: 0,
            bytes_in_last_sync: None,
        }
    }

    #[inline]
    pub fn note_put(&mut self, size: u64) {
        self.bytes_since_sync += size;
    }

    /// A sync that finds nothing counts too, so that a pause ends a fast pace.
    pub fn note_sync(&mut self) {
        if self.bytes_in_last_sync.is_some() || self.bytes_since_sync > 0 {
            self.bytes_in_last_sync = Some(self.bytes_since_sync);
        }
        self.bytes_since_sync = 0;
    }

    /// The route for a batch whose frames take `size` bytes, where its space is reserved.
    #[inline]
    pub fn route(&self, size: u64) -> Route {
        if self.syncs_each_commit && size < LARGE_COMMIT {
            return Route::Deferred;
        }
        if self.syncs_each_commit || !self.may_map {
            return Route::Positioned;
        }
        let bytes = self.bytes_since_sync + size;
        let ahead = match self.bytes_in_last_sync {
            Some(last) => last.max(bytes) / BYTES_FOR_EACH_AHEAD,
            None => bytes / BYTES_FOR_EACH_AHEAD_AT_FIRST,
        };
        if ahead >= LARGE_PAGE {
            return Route::Prefaulted { ahead };
        }
        let len = 1 << ahead.max(SMALLEST_PAGE).ilog2();
        Route::SmallPages { len }
    }

    /// Whether new space is worth filling with zeros, which writes it twice. Syncing an overwrite
    /// changes no metadata, and for a small commit that is several times faster.
    pub fn wants_zeroed_space(&self, route: Route) -> bool {
        let group = self.bytes_in_last_sync.unwrap_or(0);
        route == Route::Deferred && group.max(self.bytes_since_sync) < SMALL_GROUP
    }
}
