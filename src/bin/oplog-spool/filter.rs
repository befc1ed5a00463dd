//! Choosing databases and collections.

use anyhow::{Result, ensure};
use oplog_spool::NamespaceFilter;

#[derive(clap::Args)]
#[group(skip)]
pub struct Filter {
    /// Only this database or collection, inside transactions too. It may be repeated
    #[arg(long, value_name = "DB[.COLLECTION]", value_parser = parse_namespace)]
    ns: Vec<String>,
    /// Leave out this database or collection, inside transactions too. It may be repeated
    #[arg(long, value_name = "DB[.COLLECTION]", value_parser = parse_namespace)]
    exclude_ns: Vec<String>,
}

impl Filter {
    pub fn namespaces(&self) -> NamespaceFilter {
        let mut filter = NamespaceFilter::new();
        for name in &self.ns {
            filter = filter.include(name);
        }
        for name in &self.exclude_ns {
            filter = filter.exclude(name);
        }
        filter
    }
}

/// A pattern would match nothing, and so quietly take or keep the wrong operations.
pub fn parse_namespace(name: &str) -> Result<String> {
    let (database, collection) = name.split_once('.').unwrap_or((name, "any"));
    ensure!(
        !database.is_empty() && !collection.is_empty() && database != "*" && collection != "*",
        "give a database's name for all of it, or DB.COLLECTION; there are no wildcards"
    );
    Ok(name.into())
}
