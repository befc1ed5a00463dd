//! Damage to a closed spool: the only outcomes allowed are the exact data or a typed error.

use super::ops::Setup;
use super::{DIR, Verdict, record};
use crate::disk::sim::{Files, Sim};
use crate::{Error, Options, Result, Spool};

/// The position of the consumer that is ahead, in a specimen that has consumers.
const AHEAD: u64 = 10;

/// A small closed spool of several segments, partly consumed.
pub(super) struct Specimen {
    pub files: Files,
    has_consumers: bool,
    /// With their numbers.
    pub unread: Vec<(u64, Vec<u8>)>,
}

impl Specimen {
    /// Specimens of different seeds have the same file names, and differ in their IDs.
    pub fn new(seed: u64, setup: Setup) -> Specimen {
        let sim = Sim::new(seed);
        let spool = setup.apply(Options::simulated(&sim)).open(DIR).unwrap();
        let records: Vec<_> = (1..=18)
            .map(|stamp| record(stamp, 30 + seed as usize % 2))
            .collect();
        for batches in records.chunks(3) {
            spool.put(&batches[0]).unwrap();
            spool.put_batch(&batches[1..]).unwrap();
        }
        spool.advance(6).unwrap();
        let has_consumers = setup.0 == Setup::COMPRESSED.0;
        if has_consumers {
            spool.consumer("idle").unwrap();
            spool.consumer("ahead").unwrap().skip_to(AHEAD).unwrap();
        }
        spool.close().unwrap();
        Specimen {
            has_consumers,
            files: sim.files(),
            unread: (1..).zip(records).skip(6).collect(),
        }
    }

    /// Opens and reads `damaged`, a copy of the files. Returns whether damage was reported.
    pub fn judge(&self, damaged: &Files) -> Verdict<bool> {
        let sim = Sim::with_files(0, damaged);
        let mut read = Vec::new();
        let outcome = match Options::simulated(&sim).create(false).open(DIR) {
            Err(error) => {
                require!(sim.files() == *damaged, "a refusal changed the files");
                Err(error)
            }
            Ok(spool) => {
                self.check_consumers(&spool)?;
                let last = spool.last_write_data().map_err(|error| error.to_string())?;
                require!(
                    last.as_ref() == self.unread.last().map(|(_, last)| last),
                    "wrong last record"
                );
                spool.read_all().try_for_each(|batch| -> Result<()> {
                    read.extend(
                        batch?
                            .iter()
                            .map(|record| (record.seq(), record.bytes().to_vec())),
                    );
                    Ok(())
                })
            }
        };
        require!(self.unread.starts_with(&read), "wrong records");
        match outcome {
            Ok(()) if read.len() == self.unread.len() => Ok(false),
            Ok(()) => Err("the queue is shorter, with no error".into()),
            Err(Error::Corrupt { .. } | Error::Gap { .. } | Error::UnknownVersion { .. }) => {
                Ok(true)
            }
            // Nothing is left that shows it to be a spool.
            Err(Error::Foreign { .. } | Error::NotFound { .. })
                if damaged.keys().all(|path| path.extension().is_none()) =>
            {
                Ok(true)
            }
            Err(other) => Err(other.to_string()),
        }
    }

    /// Damage may set a consumer back, but neither loses it nor moves it on.
    pub fn check_consumers(&self, spool: &Spool) -> Verdict {
        let found = spool.consumers().map_err(|error| error.to_string())?;
        let is_right = match &found[..] {
            [ahead, idle] => ahead.position <= AHEAD && idle.position <= self.unread[0].0,
            others => others.is_empty() && !self.has_consumers,
        };
        require!(is_right, "wrong consumers: {found:?}");
        Ok(())
    }

    /// Every copy with one byte flipped, or one file cut short, removed, swapped, duplicated or
    /// taken from `other`.
    #[cfg(test)]
    pub fn each_damage(&self, other: &Specimen, mut visit: impl FnMut(&str, &Files)) {
        use crate::format::cursor::{FILE_LEN, SLOT_LEN};

        let mut try_edit = |what: String, edit: &dyn Fn(&mut Files)| {
            let mut files = self.files.clone();
            edit(&mut files);
            visit(&what, &files);
        };
        let beyond = std::path::Path::new(DIR).join(format!("{:020}-{:020}.seg", 5, 19));
        let names: Vec<_> = self.files.keys().chain([&beyond]).collect();
        for (path, bytes) in &self.files {
            let put = |bytes: Vec<u8>| {
                move |files: &mut Files| drop(files.insert(path.clone(), bytes.clone()))
            };
            // The cursor and the consumers' files are mostly padding, which is sampled.
            let is_padding = |at: usize| bytes.len() == FILE_LEN && at % 4096 > SLOT_LEN;
            for at in (0..bytes.len()).filter(|&at| !is_padding(at) || at % 61 == 0) {
                let mut flipped = bytes.clone();
                flipped[at] ^= 1 << (at % 8);
                try_edit(format!("{path:?} flipped at {at}"), &put(flipped));
                try_edit(format!("{path:?} cut at {at}"), &put(bytes[..at].to_vec()));
            }
            try_edit(format!("{path:?} removed"), &|files| {
                drop(files.remove(path))
            });
            for &to in names.iter().filter(|&&to| to != path) {
                try_edit(format!("{path:?} copied to {to:?}"), &|files| {
                    drop(files.insert(to.clone(), bytes.clone()))
                });
                try_edit(format!("{path:?} swapped with {to:?}"), &|files| {
                    files.remove(path);
                    let displaced = files.insert(to.clone(), bytes.clone());
                    files.extend(displaced.map(|bytes| (path.clone(), bytes)));
                });
            }
        }
        for (path, bytes) in &other.files {
            for &to in &names {
                try_edit(format!("another spool's {path:?} as {to:?}"), &|files| {
                    drop(files.insert(to.clone(), bytes.clone()))
                });
            }
        }
    }
}
