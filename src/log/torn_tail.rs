//! What lies past the end of the log: measuring it, and saving the intact records in it.

use std::path::PathBuf;

use super::batch::Record;
use super::names;
use super::scanner::Piece;
use super::survey::{End, Survey};
use crate::disk::Mode;
use crate::error::Result;
use crate::format::segment::{self, SegmentName};

const WRITE_LEN: usize = 1 << 20;

/// Bytes past the last whole batch that can be reached from the synced ones. No sync is known to
/// have confirmed them.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct TornTail {
    /// The segment in which they start.
    pub file: PathBuf,
    /// Where in it.
    pub offset: u64,
    /// How many there are, in this segment and later ones.
    pub bytes: u64,
    /// The intact records among them, up to the last that ends a batch. There are some when a
    /// power loss has kept later writes than it lost, or when an unsynced record is damaged.
    pub intact_records: u64,
    /// The file in which opening has saved those records, as BSON that `import` reads. It is
    /// `None` if there are none, if the spool has not been opened, or if the disk had no room.
    pub set_aside: Option<PathBuf>,
}

/// The part past the end of the log, for one survey.
pub(crate) struct Remains<'a> {
    survey: &'a Survey,
    /// Each segment that has something written past the end, with where that starts and the
    /// record that would be there.
    starts: Vec<(SegmentName, u64, u64)>,
    bytes: u64,
    intact: Intact,
}

/// The intact records, up to the last that ends a batch. Puts of later ones never returned.
#[derive(Clone, Default)]
struct Intact {
    count: u64,
    first_seq: Option<u64>,
    checksum: crc32fast::Hasher,
}

impl<'a> Remains<'a> {
    /// Preallocated zeros and bare headers do not count.
    pub fn find(survey: &'a Survey, end: &End) -> Result<Remains<'a>> {
        let mut candidates = Vec::new();
        if let Some((name, kept)) = end.unsynced.last() {
            candidates.push((*name, kept.end, end.write_seq + 1));
        }
        for &name in survey.split_at(end).1 {
            candidates.push((name, segment::HEADER_LEN as u64, name.first_seq));
        }
        let mut remains = Remains {
            survey,
            starts: Vec::new(),
            bytes: 0,
            intact: Intact::default(),
        };
        for start @ (name, offset, _) in candidates {
            let file = survey.files.dir.open_file(name, Mode::Read)?;
            let bytes = file.written_past(offset)?;
            if bytes > 0 {
                remains.starts.push(start);
                remains.bytes += bytes;
            }
        }
        remains.intact = remains.count_intact()?;
        Ok(remains)
    }

    pub fn torn_tail(&self) -> Option<TornTail> {
        let &(name, offset, _) = self.starts.first()?;
        Some(TornTail {
            file: self.survey.files.dir.join(name),
            offset,
            bytes: self.bytes,
            intact_records: self.intact.count,
            set_aside: None,
        })
    }

    /// Durably copies the intact records to a file of their own, and returns it if there are any.
    pub fn set_aside(&self) -> Result<Option<PathBuf>> {
        let Some(first_seq) = self.intact.first_seq else {
            return Ok(None);
        };
        let dir = &self.survey.files.dir;
        let name = names::cut_records(first_seq, self.intact.checksum.clone().finalize());
        dir.replace_with(&name, |file| {
            let (mut buffer, mut written, mut left) = (Vec::new(), 0, self.intact.count);
            self.for_each_intact(|record| {
                if left == 0 {
                    return Ok(());
                }
                buffer.extend_from_slice(record.bytes());
                left -= 1;
                if left == 0 || buffer.len() >= WRITE_LEN {
                    file.write_at(&buffer, written)?;
                    written += buffer.len() as u64;
                    buffer.clear();
                }
                Ok(())
            })
        })?;
        dir.sync()?;
        Ok(Some(dir.join(name)))
    }

    fn count_intact(&self) -> Result<Intact> {
        let (mut seen, mut to_batch_end) = (Intact::default(), Intact::default());
        self.for_each_intact(|record| {
            seen.count += 1;
            seen.first_seq.get_or_insert(record.seq());
            seen.checksum.update(record.bytes());
            if record.kind().ends_batch() {
                to_batch_end = seen.clone();
            }
            Ok(())
        })?;
        Ok(to_batch_end)
    }

    fn for_each_intact(&self, mut visit: impl FnMut(Record<'_>) -> Result<()>) -> Result<()> {
        for &(name, offset, seq) in &self.starts {
            let mut scanner = self.survey.files.scan(name)?;
            scanner.move_to(offset, seq);
            while let Some(piece) = scanner.next(u64::MAX)? {
                if let Piece::Records(run) = piece {
                    run.records().try_for_each(&mut visit)?;
                }
            }
        }
        Ok(())
    }
}
