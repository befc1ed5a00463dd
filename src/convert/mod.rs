//! Records in other forms: Extended JSON, and the files that `import` reads.

pub(crate) mod import;
pub(crate) mod json;
