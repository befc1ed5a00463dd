//! Compression: sealed segments are rewritten in the background, and swapped in atomically.
//!
//! Puts know nothing of it, so it weakens no promise: at any moment, and after any crash, a
//! segment is wholly its plain self or wholly its synced, compressed one.

use std::sync::Arc;

use super::appender::Appender;
use super::compression_queue::{CompressionQueue, Job};
use super::counters::Operation;
use super::reading::Reading;
use super::reclaimer::Reclaimer;
use super::segments::{Segment, Segments};
use super::status::Status;
use super::syncer::Syncer;
use crate::concurrency::Deadline;
use crate::disk::Dir;
use crate::error::{Error, Result};
use crate::log::rewrite::Rewrite;
use crate::log::scanner::Piece;

pub(super) struct Compressor {
    pub status: Arc<Status>,
    pub segments: Arc<Segments>,
    pub reading: Arc<Reading>,
    pub queue: Arc<CompressionQueue>,
    pub appender: Arc<Appender>,
    pub syncer: Arc<Syncer>,
    pub reclaimer: Arc<Reclaimer>,
}

impl Compressor {
    /// A compression thread. It runs until the spool closes, and `close` does what is left.
    pub fn run(&self) {
        let next_job = || match self.status.check_writable() {
            Ok(()) => self.queue.take().map(Ok),
            Err(stopped) => Some(Err(stopped)),
        };
        while let Some(Ok(job)) = self.status.compression.wait(Deadline::NEVER, next_job) {
            self.do_job(&job);
        }
    }

    /// Compresses every segment that is waiting, on this thread.
    pub fn compress_waiting(&self) {
        while let Some(job) = self.queue.take() {
            self.do_job(&job);
        }
    }

    fn do_job(&self, job: &Job) {
        let result = self.compress(job);
        let is_done = result.is_ok() || self.is_given_up(job);
        match result {
            Ok(()) | Err(Error::Closed | Error::SyncFailed { .. }) => {}
            Err(_) if is_done => {}
            Err(Error::Full { .. }) => {
                let number = job.segment.name.number;
                tracing::info!(number, "the disk is short, so a segment stays plain");
            }
            Err(error) => {
                tracing::warn!(%error, "cannot compress a segment, so it stays plain");
                self.status.counters.count_error(Operation::Upkeep, &error);
            }
        }
        self.queue.finish(job, is_done);
    }

    fn is_given_up(&self, job: &Job) -> bool {
        job.end_seq <= self.status.oldest_seq()
    }

    fn compress(&self, job: &Job) -> Result<()> {
        let (files, segment) = (self.segments.files()?, &job.segment);
        let plain_len = segment.allocated();
        // The copy must not take the room that the writer is about to need.
        if files.dir.free_space()? / 2 < plain_len {
            return Err(Error::Full {
                path: files.dir.path().into(),
                max_bytes: None,
            });
        }
        let seqs = segment.name.first_seq..job.end_seq;
        let mut scanner = self.segments.scan(segment, seqs, true)?;
        let mut rewrite = Rewrite::start(&files.dir, files.header(segment.name), true)?;
        while let Some(piece) = scanner.next(job.end_seq)? {
            if self.is_given_up(job) {
                return Ok(());
            }
            self.status.check_healthy()?;
            match piece {
                Piece::Records(run) => rewrite.push_records(&run)?,
                Piece::Lost(hole) if hole.flaw.is_none() => rewrite.push_hole(hole.seqs)?,
                Piece::Lost(damage) => return Err(scanner.error_for(damage)),
            }
        }
        let len = rewrite.finish()?;
        if len >= plain_len {
            return Ok(());
        }
        let file = rewrite.file();
        file.sync()?;
        if self.syncer.is_long_backlog() {
            file.evict();
        }
        // The scanner is dropped last: closing the old file frees its pages, which takes a while.
        self.reclaimer
            .unless_removed(segment, || self.swap_in(&files.dir, segment, rewrite, len))
    }

    fn swap_in(&self, dir: &Dir, segment: &Segment, rewrite: Rewrite<'_>, len: u64) -> Result<()> {
        segment.supersede();
        rewrite.install()?;
        self.segments.set_allocated(segment, len);
        // Until the rename is durable a power loss may keep either file, so syncs go on covering
        // the plain one.
        self.status.run_sync(|| dir.sync())?;
        self.appender.release_replaced(segment.name)?;
        self.reading.close_segments(|name| name == segment.name);
        self.status.publish_room();
        Ok(())
    }
}
