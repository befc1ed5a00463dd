//! What is waiting, and for whom. A scrape must not wait for the disk, so whatever takes a system
//! call is looked up beforehand, each second.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::ages::Ages;
use super::cursor::Cursor;
use super::segments::Segments;
use super::status::Status;
use crate::concurrency::Mutex;
use crate::disk::Mode;
use crate::metrics::Sample;

/// What a spool holds that is not yet consumed, and how much room is left for more.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Backlog {
    /// What the unread records take on the disk. Their share of the oldest segment is estimated.
    pub unread_bytes: u64,
    /// How long ago the oldest unread record was put, to within a second or 7%. For a record from
    /// before the open, it is the age of its segment, which may be more.
    pub oldest_age: Duration,
    /// The free space of the spool's disk, if the system says.
    pub free_bytes: Option<u64>,
    /// The named consumers, in the order of their names.
    pub consumers: Vec<ConsumerStats>,
}

/// Where a named consumer stands.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ConsumerStats {
    /// Its name.
    pub name: String,
    /// Its first record that is not acknowledged.
    pub position: u64,
    /// The number of records from that one on.
    pub lag: u64,
}

impl ConsumerStats {
    pub(crate) fn new(name: String, position: u64, write_seq: u64) -> ConsumerStats {
        let lag = write_seq + 1 - position;
        ConsumerStats {
            name,
            position,
            lag,
        }
    }
}

pub(super) struct BacklogMeter {
    pub status: Arc<Status>,
    pub segments: Arc<Segments>,
    pub cursor: Arc<Cursor>,
    pub seen: Mutex<Seen>,
}

#[derive(Default)]
pub(super) struct Seen {
    ages: Ages,
    free_bytes: Option<u64>,
    /// When the oldest unread record's segment was made, if that record is from an earlier run.
    segment_made_at: Option<SystemTime>,
}

impl BacklogMeter {
    pub fn look(&self) {
        let files = self.segments.files();
        let free_bytes = files.and_then(|files| files.dir.free_space()).ok();
        let segment_made_at = self.find_segment_made_at();
        let mut seen = self.seen.lock();
        seen.ages.mark(self.status.unread(), Instant::now());
        (seen.free_bytes, seen.segment_made_at) = (free_bytes, segment_made_at);
    }

    fn find_segment_made_at(&self) -> Option<SystemTime> {
        let segment = self.segments.holding(self.oldest_from_earlier_run()?)?;
        let dir = self.segments.files().ok()?.dir;
        let file = dir.open_file(segment.name, Mode::Read).ok()?;
        file.created().or(file.modified())
    }

    fn oldest_from_earlier_run(&self) -> Option<u64> {
        Some(self.status.read_seq()).filter(|&seq| seq <= self.status.opened_at_seq)
    }

    pub fn measure(&self) -> Backlog {
        let (consumers, unread_bytes) = (self.consumers(), self.unread_bytes());
        let seen = self.seen.lock();
        let made_at = self.oldest_from_earlier_run().and(seen.segment_made_at);
        let of_segment = made_at.and_then(|at| at.elapsed().ok()).unwrap_or_default();
        Backlog {
            consumers,
            unread_bytes,
            oldest_age: of_segment.max(seen.ages.of(self.status.read_seq(), Instant::now())),
            free_bytes: seen.free_bytes,
        }
    }

    pub fn consumers(&self) -> Vec<ConsumerStats> {
        let mut all = Vec::new();
        for consumer in self.cursor.consumers() {
            // The position is read first, so that it is not past the end.
            let (name, position) = (consumer.name.clone(), consumer.seq());
            all.push(ConsumerStats::new(name, position, self.status.write_seq()));
        }
        all
    }

    fn unread_bytes(&self) -> u64 {
        let (unread, mut bytes) = (self.status.unread(), 0.0);
        for segment in self.segments.all() {
            let held = segment.name.first_seq..segment.end_seq().min(unread.end);
            let unread_count = held.end.saturating_sub(held.start.max(unread.start));
            if unread_count > 0 {
                let share = unread_count as f64 / (held.end - held.start) as f64;
                bytes += segment.readable().min(segment.allocated()) as f64 * share;
            }
        }
        bytes as u64
    }
}

impl Backlog {
    #[rustfmt::skip]
    pub(super) fn samples(&self) -> Vec<Sample> {
        let mut samples = vec![
            Sample::count("spool_unread_bytes", "What the unread records take on the disk.", self.unread_bytes),
            Sample::new("spool_oldest_unread_age_seconds", "How long ago the oldest unread record was put.", self.oldest_age.as_secs_f64()),
            Sample::new("spool_free_bytes", "The free space of the spool's disk.", self.free_bytes.map_or(f64::NAN, |bytes| bytes as f64)),
        ];
        for ConsumerStats { name, lag, .. } in &self.consumers {
            samples.push(Sample::count("spool_consumer_lag_records", "Records from a consumer's position on.", *lag).label("consumer", name));
        }
        samples
    }
}
