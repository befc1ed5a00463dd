//! One small BSON document in a file of two slots, which are overwritten in turn. Storing needs
//! no free space, and a torn write never costs the last document that was stored.

use std::path::Path;

use bson::Document;

use crate::disk::{Dir, File, FileId, Mode, Process};
use crate::format::Flaw;
use crate::format::checkpoint::{ROOM, SLOT_LEN, decode_slot, encode_slot};
use crate::{Error, Result};

pub(crate) struct SlotFile {
    dir: Dir,
    name: String,
    file: File,
    id: FileId,
    opener: Process,
    /// That of the newer slot. Its parity says which slot that is.
    generation: u64,
    document: Document,
}

impl SlotFile {
    /// The document in the file `name`, or `None` if there is no such file. It changes nothing.
    pub fn read(dir: &Dir, name: &str) -> Result<Option<Document>> {
        Ok(read_newer_slot(dir, name)?.map(|(_, document)| document))
    }

    /// Opens the file, or creates it with an empty document. Its document and every entry of `dir`
    /// are durable when this returns.
    pub fn open(dir: &Dir, name: &str) -> Result<SlotFile> {
        let (generation, document) = match read_newer_slot(dir, name)? {
            Some(slot) => slot,
            None => {
                let empty = Document::new();
                dir.sync_ancestors()?;
                dir.replace(name, &[encode(0, &empty)?, encode(1, &empty)?].concat())?;
                (1, empty)
            }
        };
        let file = dir.open_file(name, Mode::Write)?;
        // What was read may be only in the page cache, and the caller will act on it.
        write_slot(&file, generation, &document)?;
        dir.sync()?;
        Ok(SlotFile {
            dir: dir.clone(),
            name: name.into(),
            id: file.id()?,
            file,
            opener: Process::current(),
            generation,
            document,
        })
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// The last document that is known to be stored.
    pub fn document(&self) -> &Document {
        &self.document
    }

    /// Replaces the document durably. After an error, either the old or the new one is stored.
    pub fn store(&mut self, document: Document) -> Result<()> {
        self.opener.check_current()?;
        write_slot(&self.file, self.generation + 1, &document)?;
        // A sync succeeds even for a file that the next open would not find.
        self.dir.check_holds(&self.name, Some(self.id))?;
        self.generation += 1;
        self.document = document;
        Ok(())
    }
}

fn encode(generation: u64, document: &Document) -> Result<[u8; SLOT_LEN]> {
    let bytes = document.to_vec().expect("our keys hold no zero byte");
    encode_slot(generation, &bytes).ok_or_else(|| Error::TooLarge {
        what: "the checkpoint".into(),
        size: bytes.len() as u64,
        limit: ROOM as u64,
    })
}

fn write_slot(file: &File, generation: u64, document: &Document) -> Result<()> {
    let offset = generation % 2 * SLOT_LEN as u64;
    file.write_at(&encode(generation, document)?, offset)?;
    file.sync()
}

fn read_newer_slot(dir: &Dir, name: &str) -> Result<Option<(u64, Document)>> {
    let Some(bytes) = dir.read(name, 2 * SLOT_LEN)? else {
        return Ok(None);
    };
    match newer_slot(&bytes) {
        Ok(slot) => Ok(Some(slot)),
        Err(flaw) => Err(Error::from_flaw(dir.join(name), flaw)),
    }
}

fn newer_slot(bytes: &[u8]) -> Result<(u64, Document), Flaw> {
    if bytes.len() < 2 * SLOT_LEN {
        return Err(Flaw::Short);
    }
    let (first, second) = bytes.split_at(SLOT_LEN);
    let (generation, document) = match (decode_slot(first), decode_slot(second)) {
        // The other slot may be out of date.
        (Err(flaw @ Flaw::Version(_)), _) | (_, Err(flaw @ Flaw::Version(_))) => return Err(flaw),
        (Ok(first), Ok(second)) => first.max(second),
        (first, second) => first.or(second)?,
    };
    let document = Document::from_reader(document).map_err(|_| Flaw::Contents)?;
    Ok((generation, document))
}
