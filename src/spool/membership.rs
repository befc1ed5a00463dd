//! Making and removing named consumers.
//!
//! A consumer exists from when `meta` lists it until its file is marked as removed. The file is
//! made before it is listed, and stays for as long as it is, so a missing one is always damage.

use std::sync::Arc;

use super::appender::Appender;
use super::cursor::Cursor;
use super::options::Options;
use super::position::Position;
use super::reclaimer::Reclaimer;
use super::segments::Segments;
use super::status::Status;
use crate::concurrency::Closable;
use crate::error::{Error, Result};
use crate::format::consumer::{self, MAX_CONSUMERS, WorkerFile};
use crate::format::meta;
use crate::log::consumer_file;

pub(super) struct Membership {
    /// Its lock lets one change run at a time, and a close wait for it.
    pub options: Closable<Options>,
    pub status: Arc<Status>,
    pub segments: Arc<Segments>,
    pub cursor: Arc<Cursor>,
    pub appender: Arc<Appender>,
    pub reclaimer: Arc<Reclaimer>,
}

impl Membership {
    /// Claims the consumer of this name, which is made if there is none.
    pub fn claim(&self, name: &str) -> Result<Arc<Position>> {
        self.status.check_open()?;
        self.options.with(|options| {
            let position = match self.find(name) {
                Some(position) => position,
                None => self.create(name, options)?,
            };
            position.claim().map(|()| position)
        })
    }

    /// Says whether there was one.
    pub fn remove(&self, name: &str) -> Result<bool> {
        self.status.check_open()?;
        self.options.with(|_| {
            let Some(position) = self.find(name) else {
                return Ok(false);
            };
            position.claim()?;
            position
                .mark_removed()
                .inspect_err(|_| position.release())?;
            self.cursor.remove_consumer(name)?;
            position.close();

            // The rest only frees space, and is done later if it fails now.
            let dir = self.segments.files()?.dir;
            let _ = self.cursor.follow_consumers();
            // A worker's dead letters are the user's data, so they stay.
            dir.discard(WorkerFile::Attempts.get_name(name));
            dir.discard(WorkerFile::Reserve.get_name(name));
            if self.reclaimer.list_consumers(self.names()).is_ok() {
                dir.discard(consumer::file_name(name));
            }
            Ok(true)
        })
    }

    pub fn close(&self) {
        self.options.close();
    }

    fn find(&self, name: &str) -> Option<Arc<Position>> {
        let mut consumers = self.cursor.consumers().into_iter();
        consumers.find(|consumer| consumer.name == name)
    }

    fn names(&self) -> Vec<String> {
        let consumers = self.cursor.consumers();
        consumers.iter().map(|it| it.name.clone()).collect()
    }

    fn create(&self, name: &str, options: &Options) -> Result<Arc<Position>> {
        let old_names = self.names();
        let refuse = |reason| {
            Err(Error::InvalidConsumer {
                name: name.into(),
                reason,
            })
        };
        if !consumer::is_valid_name(name) {
            return refuse("a name has 1 to 100 bytes, and no control character");
        }
        if old_names.len() >= MAX_CONSUMERS {
            return refuse("the spool has 256 already, which is the most");
        }
        self.status.check_writable()?;
        let mut names = [&old_names[..], &[name.into()]].concat();
        names.sort_unstable();

        self.appender.reserve_for_names(meta::names_len(&names))?;
        let files = self.segments.files()?;
        let dir = &files.dir;
        match dir.file_len(consumer::file_name(name)) {
            Err(error) if error.is_missing_file() => {}
            Err(error) => return Err(error),
            // `meta` may still list a removed consumer of this name. Replacing its file would
            // restore that consumer, even if this call then fails.
            Ok(_) => self.reclaimer.list_consumers(old_names.clone())?,
        }
        let file = consumer_file::create(dir, files.id, name)?;
        self.status.run_sync(|| dir.sync())?;
        if let Err(error) = self.reclaimer.list_consumers(names) {
            // Or else a later checkpoint would list it after all.
            let _ = self.reclaimer.list_consumers(old_names);
            return Err(error);
        }
        let position = Arc::new(Position::new(
            name.into(),
            file,
            options,
            self.status.clone(),
        ));
        self.cursor.add_consumer(position.clone())?;
        Ok(position)
    }
}
