//! Why an import failed, and what it left.

use std::io;

use crate::Error;

/// A failed import.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
#[non_exhaustive]
pub struct ImportError {
    /// What went wrong.
    #[source]
    pub cause: ImportCause,
    /// What became of the spool.
    pub aftermath: Aftermath,
}

/// What stopped an import.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ImportCause {
    /// A record is torn, malformed, too large or unreadable.
    #[error("record {number}, at offset {offset}: {reason}")]
    Record {
        /// Its place in the input, from 1, counting skipped records.
        number: u64,
        /// Where it starts: in compressed input, among the unpacked bytes; in JSON, in the text as UTF-8
        /// without a byte-order mark.
        offset: u64,
        /// What is wrong.
        reason: String,
    },

    /// The input is compressed or bundled in a way that cannot be read.
    #[error("it is packed with {packing}, which import does not read")]
    Unsupported {
        /// The name of the format, such as `xz`.
        packing: &'static str,
    },

    /// An input that must be checked whole could not be read, or copied to the spool's directory.
    #[error("cannot make the temporary copy that is checked first: {0}")]
    TemporaryCopy(#[source] io::Error),

    /// The input is a `mongodump --archive` file that holds no oplog.
    #[error("it is a {}mongodump archive without an oplog", if *.gzipped { "gzipped " } else { "" })]
    Archive {
        /// Whether it was made with `--gzip`.
        gzipped: bool,
    },

    /// The input is a folder with no oplog in it.
    #[error(
        "the folder has no oplog.bson or local/oplog.rs.bson: run mongodump with --oplog, \
         or name one file in the folder"
    )]
    NoOplog,

    /// The spool has had records, and appending was not asked for.
    #[error("the spool already has records")]
    NotEmpty,

    /// The input has fewer records than were to be skipped.
    #[error("it has only {records} records, so {skip} cannot be skipped")]
    TooFewToSkip {
        /// The records in the input.
        records: u64,
        /// The records to skip.
        skip: u64,
    },

    /// The spool could not be opened, written or synced.
    #[error(transparent)]
    Spool(#[from] Error),
}

/// What a failed import left.
#[derive(Debug)]
pub enum Aftermath {
    /// No record was kept, and no spool was left where there was none.
    Unchanged,
    /// The import had created the spool and put records in it, and has removed it. Appending would
    /// have kept them.
    Removed,
    /// The records before the failure are in the spool, and synced.
    Kept {
        /// How many went in.
        imported: u64,
        /// How many to skip, to go on from there.
        skip: u64,
    },
    /// The spool could not be synced or removed, so it may hold any number of the records.
    Unknown(Box<Error>),
}

impl From<ImportCause> for ImportError {
    fn from(cause: ImportCause) -> ImportError {
        let aftermath = Aftermath::Unchanged;
        ImportError { cause, aftermath }
    }
}
