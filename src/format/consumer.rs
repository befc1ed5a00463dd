//! A named consumer's file. It has the cursor's layout, and `meta` lists the names.

use std::fmt::Write;

use super::SpoolId;

/// The longest name, in bytes. In hexadecimal it still fits a file's name.
pub(crate) const MAX_NAME_LEN: usize = 100;
/// Each has a file open, and a sync may have to write them all.
pub(crate) const MAX_CONSUMERS: usize = 256;

const FILE_PREFIX: &str = "consumer-";
const WORKER_PREFIX: &str = "worker-";

pub(crate) fn is_valid_name(name: &str) -> bool {
    (1..=MAX_NAME_LEN).contains(&name.len()) && !name.contains(char::is_control)
}

pub(crate) fn file_name(name: &str) -> String {
    format!("{FILE_PREFIX}{}", encode_name(name))
}

/// The consumer that a file is for, if it is for one.
pub(crate) fn name_of_file(file: &str) -> Option<String> {
    decode_name(file.strip_prefix(FILE_PREFIX)?)
}

/// What a worker keeps in its spool's directory, beside its consumer's file.
#[derive(Clone, Copy)]
pub(crate) enum WorkerFile {
    Attempts,
    Reserve,
    /// A subdirectory.
    DeadLetters,
}

impl WorkerFile {
    pub fn get_name(self, worker_name: &str) -> String {
        let extension = match self {
            WorkerFile::Attempts => "attempts",
            WorkerFile::Reserve => "reserve",
            WorkerFile::DeadLetters => "dead-letters",
        };
        format!("{WORKER_PREFIX}{}.{extension}", encode_name(worker_name))
    }

    /// The worker's name, if `file` is of this kind.
    pub fn parse_name(self, file: &str) -> Option<String> {
        parse_worker_name(file).filter(|name| file == self.get_name(name))
    }
}

/// The worker that a file belongs to, if it belongs to one.
pub(crate) fn parse_worker_name(file: &str) -> Option<String> {
    decode_name(file.strip_prefix(WORKER_PREFIX)?.split_once('.')?.0)
}

/// In hexadecimal, no name is a path, and no two are one to a file system that ignores case.
fn encode_name(name: &str) -> String {
    let mut digits = String::new();
    for byte in name.bytes() {
        write!(digits, "{byte:02x}").expect("writing to a String cannot fail");
    }
    digits
}

fn decode_name(digits: &str) -> Option<String> {
    let mut bytes = Vec::new();
    for pair in digits.as_bytes().chunks(2) {
        bytes.push(u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()?);
    }
    let name = String::from_utf8(bytes).ok()?;
    (is_valid_name(&name) && encode_name(&name) == digits).then_some(name)
}

/// The ID in its slots. It depends on the name, so that a file in another's place is noticed.
pub(crate) fn slot_id(SpoolId(mut id): SpoolId, name: &str) -> SpoolId {
    let checksum = crc32fast::hash(name.as_bytes()).to_le_bytes();
    for (byte, mask) in id.iter_mut().zip(checksum) {
        *byte ^= mask;
    }
    SpoolId(id)
}
