//! Building an open spool's parts from the lowest up, and closing them from the highest down.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::appender::{Appender, Start};
use super::background::Background;
use super::backlog::BacklogMeter;
use super::compression_queue::{self, CompressionQueue, Job};
use super::compressor::Compressor;
use super::cursor::Cursor;
use super::last_record::LastRecord;
use super::membership::Membership;
use super::options::{Options, RetentionLimits};
use super::position::Position;
use super::putting::Putting;
use super::reader::Reader;
use super::reading::Reading;
use super::reclaimer::{Checkpointed, Reclaimer};
use super::retention::Retention;
use super::segments::Segments;
use super::stats::Stats;
use super::status::Status;
use super::syncer::Syncer;
use super::tail::Tail;
use crate::concurrency::{Closable, Mutex, thread};
use crate::disk::{Dir, Lock};
use crate::error::{Context, Error, Result};
use crate::format::SpoolId;
use crate::format::meta::Meta;
use crate::log::origin::Origin;
use crate::log::recovery::{self, Recovery};
use crate::log::spare::Spare;
use crate::log::{directory, retention_mark};
use crate::metrics::Registration;

/// Appending to a compressed segment means compressing it again, which is done up to this size.
const MAX_RECOMPRESSED: u64 = 1 << 20;

pub(super) struct Parts {
    pub id: SpoolId,
    pub path: PathBuf,
    pub recovery: Recovery,
    pub status: Arc<Status>,
    pub segments: Arc<Segments>,
    pub cursor: Arc<Cursor>,
    pub reading: Arc<Reading>,
    pub last_record: Arc<LastRecord>,
    compression: Arc<CompressionQueue>,
    appender: Arc<Appender>,
    pub syncer: Arc<Syncer>,
    pub reclaimer: Arc<Reclaimer>,
    pub compressor: Arc<Compressor>,
    pub background: Arc<Background>,
    pub putting: Putting,
    pub membership: Membership,
    pub backlog: Arc<BacklogMeter>,
    /// Held throughout a close, so that a second caller returns only once the directory is free.
    owned: Mutex<Option<Owned>>,
}

/// What the spool has for as long as it is open.
struct Owned {
    threads: Vec<thread::JoinHandle<()>>,
    registrations: Vec<Registration>,
    dir: Dir,
    _lock: Lock,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Close,
    Delete,
}

impl Parts {
    pub fn open(dir: &Dir, options: &Options) -> Result<Parts> {
        let lock = dir.lock()?;
        let found = recovery::recover(dir, options.create)?;
        let (meta, slots, last) = (found.meta, found.cursor, found.end.last_record);

        let read_seq = slots.live.stored().read_seq;
        let retained = found.oldest_seq..read_seq;
        let options = &apply_retention_mark(dir, options, found.retention_mark, retained)?;
        let status = Arc::new(Status::new(
            options,
            found.oldest_seq,
            read_seq,
            found.end.write_seq,
        ));
        let segments = Arc::new(Segments::new(found.files));
        for (name, len) in found.segments {
            segments.push(name, len);
        }
        let start = find_start(&segments, &meta, last.as_deref())?;
        let checkpointed = Checkpointed {
            first_segment: meta.first_segment,
            next_segment: start.next_segment,
            have_consumers_changed: found.consumers.len() != meta.consumers.len(),
            consumers: found
                .consumers
                .iter()
                .map(|(name, _)| name.clone())
                .collect(),
        };

        let cursor = Arc::new(Cursor::new(
            slots.live,
            options,
            status.clone(),
            segments.clone(),
        ));
        for (name, file) in found.consumers {
            cursor.add_consumer(Arc::new(Position::new(name, file, options, status.clone())))?;
        }
        let backlog = Arc::new(BacklogMeter {
            status: status.clone(),
            segments: segments.clone(),
            cursor: cursor.clone(),
            seen: Mutex::default(),
        });
        let origin = Origin::new(meta.id, dir.path());
        let reading = Arc::new(Reading::new(origin, status.clone(), segments.clone()));
        let last_record = Arc::new(LastRecord::new(last, status.clone(), reading.clone()));
        let compression = Arc::new(queue_plain_segments(
            options, &status, &segments, &meta, &start,
        ));
        let appender = Arc::new(Appender::new(
            start,
            options,
            status.clone(),
            segments.clone(),
            compression.clone(),
        ));
        let syncer = Arc::new(Syncer::new(
            (slots.durable, slots.durable_slot),
            options,
            status.clone(),
            segments.clone(),
            cursor.clone(),
            appender.clone(),
        )?);
        let reclaimer = Arc::new(Reclaimer {
            checkpointed: Closable::new(checkpointed),
            retention: Retention::new(options, status.clone(), segments.clone()),
            status: status.clone(),
            segments: segments.clone(),
            reading: reading.clone(),
            last_record: last_record.clone(),
            compression: compression.clone(),
            appender: appender.clone(),
            syncer: syncer.clone(),
        });
        Ok(Parts {
            id: meta.id,
            path: dir.path().into(),
            recovery: found.report,
            compressor: Arc::new(Compressor {
                status: status.clone(),
                segments: segments.clone(),
                reading: reading.clone(),
                queue: compression.clone(),
                appender: appender.clone(),
                syncer: syncer.clone(),
                reclaimer: reclaimer.clone(),
            }),
            background: Arc::new(Background {
                sync_interval: options.sync_interval,
                backlog: backlog.clone(),
                status: status.clone(),
                segments: segments.clone(),
                compression: compression.clone(),
                appender: appender.clone(),
                syncer: syncer.clone(),
                reclaimer: reclaimer.clone(),
            }),
            putting: Putting {
                syncs_each_commit: options.syncs_each_commit(),
                path: dir.path().into(),
                cursor: cursor.clone(),
                status: status.clone(),
                compression: compression.clone(),
                appender: appender.clone(),
                syncer: syncer.clone(),
                reclaimer: reclaimer.clone(),
            },
            membership: Membership {
                options: Closable::new(options.clone()),
                status: status.clone(),
                segments: segments.clone(),
                cursor: cursor.clone(),
                appender: appender.clone(),
                reclaimer: reclaimer.clone(),
            },
            backlog,
            status,
            segments,
            cursor,
            reading,
            last_record,
            compression,
            appender,
            syncer,
            reclaimer,
            owned: Mutex::new(Some(Owned {
                threads: Vec::new(),
                registrations: Vec::new(),
                dir: dir.clone(),
                _lock: lock,
            })),
        })
    }

    pub fn start_threads(&self) -> Result<()> {
        let background = self.background.clone();
        self.spawn("spool-sync", move || background.run())?;
        if self.compression.is_enabled() {
            for _ in 0..compression_queue::THREADS {
                let compressor = self.compressor.clone();
                self.spawn("spool-compress", move || compressor.run())?;
            }
        }
        Ok(())
    }

    fn spawn(&self, name: &str, run: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut owned = self.owned.lock();
        let owned = owned.as_mut().ok_or(Error::Closed)?;
        let thread = thread::Builder::new().name(name.into()).spawn(run);
        owned
            .threads
            .push(thread.context("start a thread for", &self.path)?);
        Ok(())
    }

    pub fn reader(&self, seq: u64) -> Reader {
        Reader::new(self.status.clone(), self.reading.clone(), seq)
    }

    pub fn register_metrics(
        &self,
        registry: &prometheus::Registry,
        name: &str,
        stage: &str,
    ) -> Result<()> {
        self.status.check_open()?;
        let meter = self.backlog.clone();
        meter.look();
        let (name, stage) = (name.to_owned(), stage.to_owned());
        let sample = move || {
            let backlog = meter.measure();
            Stats::of(&meter.status, &meter.segments).samples(&backlog, &name, &stage)
        };
        let mut owned = self.owned.lock();
        let owned = owned.as_mut().ok_or(Error::Closed)?;
        owned
            .registrations
            .push(Registration::new(registry, sample)?);
        Ok(())
    }

    /// Closes the spool, and releases its lock whatever fails.
    pub fn end(&self, ending: Ending) -> Result<()> {
        self.status.check_not_forked()?;
        let mut guard = self.owned.lock();
        let mut owned = guard.take().ok_or(Error::Closed)?;
        self.status.close();
        owned.registrations.clear();
        for thread in owned.threads.drain(..) {
            // A panic there has been printed already, and closing does the thread's work.
            let _ = thread.join();
        }
        self.membership.close();
        let stored = match ending {
            Ending::Close => self.store_everything(),
            Ending::Delete => Ok(()),
        };
        self.status.publish_ended();

        // Each waits for the call that is in it, so nothing touches the files after this.
        self.reclaimer.close();
        self.syncer.close();
        self.appender.close();
        self.last_record.close();
        self.cursor.close();
        self.segments.close();
        self.reading.close_segments(|_| true);

        if ending == Ending::Delete {
            directory::delete(&owned.dir)?;
            // `stats` outlives the files, and must not count them.
            while self.segments.len() > 0 {
                self.segments.pop_oldest();
            }
        }
        stored
    }

    fn store_everything(&self) -> Result<()> {
        // These two wait for a put and an advance that began before the close.
        let last_seq = self.appender.last_seq()?;
        self.cursor.wait_for_advances()?;
        self.syncer.sync_through(last_seq)?;
        if self.compression.is_enabled() {
            // Records come first, so that a kill during a long compression loses nothing.
            self.reclaimer.sync_and_reclaim()?;
            self.appender.seal()?;
            self.compressor.compress_waiting();
        }
        self.reclaimer.sync_for_close()?;
        self.cursor.note_closed()
    }
}

/// The options that apply, once the directory says whether they retain consumed records.
fn apply_retention_mark(
    dir: &Dir,
    options: &Options,
    mark: Option<u64>,
    retained: Range<u64>,
) -> Result<Options> {
    let mut options = options.clone();
    if options.retains_as_found && mark.is_some() {
        options.retention.get_or_insert(RetentionLimits::NONE);
    }
    let first_seq = mark.unwrap_or(retained.start).min(retained.start);
    if options.retention.is_none() {
        retention_mark::log_discarded(dir, retained, "the options have no retention");
    }
    retention_mark::replace(dir, mark, options.retention.map(|_| first_seq))?;
    Ok(options)
}

/// Goes on in the newest segment, unless it is retired or would be costly to compress again.
fn find_start(segments: &Segments, meta: &Meta, last_record: Option<&[u8]>) -> Result<Start> {
    let files = segments.files()?;
    let mut start = Start {
        tail: None,
        next_segment: meta.first_segment,
        spare: Spare::find(&files.dir, meta),
    };
    let Some(newest) = segments.newest() else {
        return Ok(start);
    };
    if newest.name.number < meta.first_segment {
        return Ok(start);
    }
    start.next_segment = newest.name.number + 1;
    if newest.name.number >= meta.first_plain || newest.allocated() < MAX_RECOMPRESSED {
        start.tail = Some(Tail::resume(&files, newest)?);
    }
    // A power loss may have taken the spare. A full disk must open all the same.
    let last_len = last_record.map_or(0, <[u8]>::len);
    if !start.spare.fits(last_len) {
        match start.spare.reserve_for(&files.dir, last_len) {
            Ok(()) | Err(Error::Full { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(start)
}

/// A queue of the sealed segments that earlier runs left plain.
fn queue_plain_segments(
    options: &Options,
    status: &Arc<Status>,
    segments: &Segments,
    meta: &Meta,
    start: &Start,
) -> CompressionQueue {
    let first_unsealed = start.next_segment - u64::from(start.tail.is_some());
    let first_plain = meta.first_plain.min(first_unsealed);
    let queue = CompressionQueue::new(options, first_plain, status.clone());
    for segment in segments.all() {
        if (first_plain..first_unsealed).contains(&segment.name.number) {
            queue.add(Job {
                end_seq: segment.end_seq().min(status.write_seq() + 1),
                segment,
                is_new: false,
            });
        }
    }
    queue
}
