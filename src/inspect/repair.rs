//! Making a damaged spool open again, with every intact record and a hole for each lost one.
//!
//! A file is replaced only by an atomic rename, after a synced copy of it has been set aside. So
//! a repair that crashes leaves a spool that the next one finishes, with the same result.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::salvage::Salvage;
use super::verify::{self, Findings, Report};
use crate::disk::{Dir, File, Mode};
use crate::error::{Error, Result};
use crate::format::consumer::WorkerFile;
use crate::format::cursor::{Slot, Slots};
use crate::format::meta::Meta;
use crate::format::segment::SegmentName;
use crate::log::names::{self, CURSOR, META};
use crate::log::rewrite::Rewrite;
use crate::log::scanner::Piece;
use crate::log::torn_tail::Remains;

/// Each missing segment is replaced by a file. More than this many mean that a name is wrong.
const MAX_MISSING_SEGMENTS: u64 = 100_000;

/// What a repair did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Repair {
    /// What it found, as [`verify`](super::verify) would have reported it.
    pub found: Report,
    /// The originals of the files that it replaced or removed. They stay until someone removes
    /// them, or the spool is deleted.
    pub set_aside: Vec<PathBuf>,
}

/// Repairs the spool in `dir`, which must not be open. It changes nothing if the spool is sound.
/// `progress` is as for [`verify`](super::verify), which shows beforehand what would be lost.
///
/// Lost records become holes: a read stops at one with [`Error::Gap`] until the spool is advanced
/// past it. It needs free space for a copy of each damaged segment, and for one more.
pub fn repair(dir: impl AsRef<Path>, progress: impl Fn(u64) + Sync) -> Result<Repair> {
    repair_in(&Dir::open(dir.as_ref())?, &progress)
}

pub(crate) fn repair_in(dir: &Dir, progress: &(dyn Fn(u64) + Sync)) -> Result<Repair> {
    let _lock = dir.lock()?;
    dir.adopt_owner_of(META);
    dir.adopt_owner_of(CURSOR);
    let salvage = Salvage::of(dir)?;
    let mut findings = verify::check(dir, &salvage, progress)?;
    let mut set_aside = Vec::new();
    if !findings.report.damage.is_empty() {
        check_numbers(dir, &salvage)?;
        // Rewriting the last segment leaves out its torn tail.
        if let Some(torn_tail) = &mut findings.report.torn_tail {
            torn_tail.set_aside = Remains::find(&salvage.survey, &salvage.end)?.set_aside()?;
        }
        let mut repairer = Repairer {
            dir,
            salvage: &salvage,
            findings: &findings,
            names_taken: dir.list()?.into_iter().collect(),
            set_aside: &mut set_aside,
        };
        // They can name records that are lost, whose numbers new records will get.
        for name in &repairer.names_taken {
            if WorkerFile::Attempts.parse_name(name).is_some() {
                dir.remove(name)?;
            }
        }
        repairer.remove_unusable_files()?;
        repairer.mend_segments()?;
        let first_segment = repairer.mend_start()?;
        repairer.write_positions(first_segment)?;
        let places = findings.report.damage.len();
        tracing::info!(dir = ?dir.path(), places, "repaired the spool");
    }
    Ok(Repair {
        found: findings.report,
        set_aside,
    })
}

fn check_numbers(dir: &Dir, salvage: &Salvage) -> Result<()> {
    let segments = salvage.segments();
    if let [(first, _), .., (last, _)] = segments[..]
        && last.number - first.number >= segments.len() as u64 + MAX_MISSING_SEGMENTS
    {
        let reason = format!("over {MAX_MISSING_SEGMENTS} segments are missing before it");
        return Err(Error::corrupt_file(dir.join(last), reason));
    }
    Ok(())
}

struct Repairer<'a> {
    dir: &'a Dir,
    salvage: &'a Salvage,
    findings: &'a Findings,
    names_taken: HashSet<String>,
    set_aside: &'a mut Vec<PathBuf>,
}

impl Repairer<'_> {
    /// Sets aside the files that are no part of the log. New segments may need their numbers.
    fn remove_unusable_files(&mut self) -> Result<()> {
        let (survey, end) = (&self.salvage.survey, &self.salvage.end);
        let lost = self.salvage.lost_files.iter().map(|(name, _)| name.clone());
        let outside = survey.retired.iter().chain(survey.split_at(end).1);
        for name in lost.chain(outside.map(SegmentName::to_string)) {
            self.copy_aside(&name)?;
            // The others are replaced at the end.
            if SegmentName::parse(&name).is_some() {
                self.dir.remove(name)?;
            }
        }
        Ok(())
    }

    /// Rewrites the damaged segments, and writes an empty one for each number that is missing.
    fn mend_segments(&mut self) -> Result<()> {
        // Newest first: once the synced position is readable, later damage looks like a torn tail.
        let mut next_number = 0;
        for &(name, end_seq) in self.findings.segments.iter().rev() {
            for number in name.number + 1..next_number {
                let first_seq = end_seq;
                self.write_lost_segment(SegmentName { number, first_seq }, end_seq)?;
            }
            next_number = name.number;
            if let Some(&has_blocks) = self.findings.damaged_segments.get(&name) {
                self.copy_aside(&name.to_string())?;
                self.rewrite_segment(name, end_seq, has_blocks)?;
            } else if end_seq > self.salvage.survey.stored.synced_seq + 1 {
                let file = self.dir.open_file(name, Mode::Write)?;
                file.sync()?;
            }
        }
        Ok(())
    }

    /// Puts a hole in the place of unread records before the first segment. Returns the number of
    /// the segment that is then the first.
    fn mend_start(&self) -> Result<u64> {
        let (survey, read_seq) = (&self.salvage.survey, self.salvage.read_seq());
        let first = match self.salvage.segments().first() {
            Some(&(name, _)) => name,
            None => {
                let last_listed = survey.retired.iter().chain(&survey.segments).next_back();
                let unused = last_listed.map_or(0, |name| name.number + 1);
                SegmentName {
                    number: unused.max(survey.meta.first_segment) + 1,
                    first_seq: self.salvage.end.write_seq + 1,
                }
            }
        };
        if read_seq >= first.first_seq {
            // Retained segments stay.
            let oldest = self.findings.segments.first();
            return Ok(oldest.map_or(first.number, |(name, _)| name.number));
        }
        if first.number == 1 {
            let reason = "the first segment starts too late";
            return Err(Error::corrupt_file(self.dir.join(first), reason));
        }
        let name = SegmentName {
            number: first.number - 1,
            first_seq: read_seq,
        };
        self.write_lost_segment(name, first.first_seq)?;
        Ok(name.number)
    }

    fn write_positions(&self, first_segment: u64) -> Result<()> {
        let Salvage { survey, end, .. } = self.salvage;
        // With the last record lost, the one before it is where the source can be read again.
        let last_intact = self.findings.last_intact_record.as_ref();
        let meta = Meta {
            write_seq: end.write_seq,
            read_seq: self.salvage.read_seq(),
            first_segment,
            last_write_data: last_intact.or(end.last_record.as_ref()).cloned(),
            ..survey.meta.clone()
        };
        for consumer in &survey.consumers {
            let slot = Slot {
                read_seq: consumer.slot.read_seq.min(meta.write_seq + 1),
                synced_seq: meta.write_seq,
                ..consumer.slot
            };
            self.install(&consumer.file_name(), |file| {
                file.write_at(&Slots::encode_new(slot), 0)
            })?;
        }
        let slot = Slot {
            read_seq: meta.read_seq,
            synced_seq: meta.write_seq,
            ..Slot::new(meta.id)
        };
        self.install(META, |file| file.write_at(&meta.encode(), 0))?;
        self.install(CURSOR, |file| file.write_at(&Slots::encode_new(slot), 0))
    }

    fn copy_aside(&mut self, name: &str) -> Result<()> {
        let original = match self.dir.open_file(name, Mode::Read) {
            Err(error) if error.is_missing_file() => return Ok(()),
            file => file?,
        };
        let mut count = 1;
        while !self.names_taken.insert(names::original(name, count)) {
            count += 1;
        }
        let copy = names::original(name, count);
        self.set_aside.push(self.dir.join(&copy));
        self.install(&copy, |file| file.copy_from(&original, 0..original.len()?))
    }

    fn install(&self, name: &str, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        self.dir.replace_with(name, fill)?;
        self.dir.sync()
    }

    /// Writes a segment again, with a hole for each loss.
    fn rewrite_segment(&self, name: SegmentName, end_seq: u64, compress: bool) -> Result<()> {
        let files = &self.salvage.survey.files;
        let mut rewrite = Rewrite::start(self.dir, files.header(name), compress)?;
        let mut scanner = files.scan(name)?;
        while let Some(piece) = scanner.next(end_seq)? {
            match piece {
                Piece::Records(run) => rewrite.push_records(&run)?,
                Piece::Lost(loss) => rewrite.push_hole(loss.seqs)?,
            }
        }
        install_segment(rewrite)
    }

    /// Writes a segment whose records, if it had any, are all lost.
    fn write_lost_segment(&self, name: SegmentName, end_seq: u64) -> Result<()> {
        let header = self.salvage.survey.files.header(name);
        let mut rewrite = Rewrite::start(self.dir, header, false)?;
        if name.first_seq < end_seq {
            rewrite.push_hole(name.first_seq..end_seq)?;
        }
        install_segment(rewrite)
    }
}

fn install_segment(mut rewrite: Rewrite<'_>) -> Result<()> {
    rewrite.finish()?;
    let file = rewrite.file();
    file.sync()?;
    rewrite.install()
}
