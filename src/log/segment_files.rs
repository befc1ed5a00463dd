//! Opening the segment files of one spool.

use std::ops::Range;

use super::scanner::Scanner;
use crate::disk::{Access, Dir, Mode};
use crate::error::{Error, Result};
use crate::format::SpoolId;
use crate::format::segment::{Header, SegmentName};

#[derive(Clone)]
pub(crate) struct SegmentFiles {
    pub dir: Dir,
    pub id: SpoolId,
}

impl SegmentFiles {
    /// The header that segment `name` should have.
    pub fn header(&self, name: SegmentName) -> Header {
        Header { id: self.id, name }
    }

    /// A scanner that copies what it reads. The segment's header is still to be checked.
    pub fn scan(&self, name: SegmentName) -> Result<Scanner> {
        self.scan_with(name, Access::COPY)
    }

    fn scan_with(&self, name: SegmentName, access: Access) -> Result<Scanner> {
        let file = self.dir.open_file(name, Mode::Read)?;
        Scanner::new(file, self.header(name), access)
    }

    /// A scanner for reading the records `seqs`, which segment `name` should hold. They are a gap
    /// if the file is missing, and corrupt if its header is.
    pub fn open(&self, name: SegmentName, seqs: Range<u64>, access: Access) -> Result<Scanner> {
        let scanner = match self.scan_with(name, access) {
            Err(error) if error.is_missing_file() => return Err(self.gap(Some(name), seqs)),
            scanner => scanner?,
        };
        match scanner.header_flaw()? {
            Some(flaw) => Err(scanner.header_error(flaw, seqs)),
            None => Ok(scanner),
        }
    }

    /// The error for records that no file holds. They belong in or before the segment `near`.
    pub fn gap(&self, near: Option<SegmentName>, seqs: Range<u64>) -> Error {
        let file = match near {
            Some(name) => self.dir.join(name),
            None => self.dir.path().into(),
        };
        let offset = 0;
        Error::Gap { file, offset, seqs }
    }
}
