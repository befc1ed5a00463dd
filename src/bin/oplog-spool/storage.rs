//! What `import`, `capture` and `migrate` share: how the spool is stored.

use oplog_spool::{Compression, Options};

#[derive(clap::Args)]
pub struct Storage {
    /// Compress the spool with LZ4, records from earlier runs included
    #[arg(long)]
    compress: bool,
}

impl Storage {
    pub fn compression(&self) -> Compression {
        match self.compress {
            true => Compression::Lz4,
            false => Compression::None,
        }
    }

    pub fn options(&self) -> Options {
        Options::new().compression(self.compression())
    }
}
