//! Records as Extended JSON, written straight from their bytes.

mod findings;
mod keys;
mod number;
mod pretty;
mod text;
mod walk;

pub use findings::{JsonError, JsonFlag, JsonLoss, MAX_JSON_DEPTH};
pub(super) use keys::opens_wrapper;

/// Prints records as Extended JSON: by default canonical and one to a line, as `bsondump` does.
///
/// Unlike `bsondump`, it escapes DEL and the C1 controls, which a terminal might obey.
///
/// ```
/// use oplog_spool::{bson::rawdoc, inspect::JsonWriter};
///
/// let mut out = Vec::new();
/// let flags = JsonWriter::new().write(rawdoc! { "n": 1 }.as_bytes(), &mut out)?;
/// assert_eq!(out, b"{\"n\":{\"$numberInt\":\"1\"}}\n");
/// assert!(flags.is_empty());
/// # Ok::<(), oplog_spool::inspect::JsonError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct JsonWriter {
    relaxed: bool,
    pretty: bool,
}

impl JsonWriter {
    /// A writer of canonical, compact JSON.
    pub fn new() -> JsonWriter {
        JsonWriter::default()
    }

    /// Prints plain numbers and RFC 3339 dates. This drops the width of integers, with no flag.
    pub fn relaxed(mut self, relaxed: bool) -> JsonWriter {
        self.relaxed = relaxed;
        self
    }

    /// Prints a field to a line, indented with tabs.
    pub fn pretty(mut self, pretty: bool) -> JsonWriter {
        self.pretty = pretty;
        self
    }

    /// Appends `record` and a newline to `out`, and returns the first place in the record of each
    /// kind of thing that JSON cannot hold.
    ///
    /// # Errors
    ///
    /// If the record is malformed or nested past [`MAX_JSON_DEPTH`]. `out` is then as it was.
    pub fn write(&self, record: &[u8], out: &mut Vec<u8>) -> Result<Vec<JsonFlag>, JsonError> {
        let start = out.len();
        let flags = walk::write(record, self.relaxed, out).inspect_err(|_| out.truncate(start))?;
        if self.pretty {
            let compact = out.split_off(start);
            pretty::indent(&compact, out);
        }
        out.push(b'\n');
        Ok(flags)
    }
}
