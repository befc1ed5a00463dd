//! Giving databases and collections other names on the target.

use anyhow::{Result, bail};
use clap::error::ErrorKind;
use oplog_spool::NamespaceRenames;

#[derive(clap::Args)]
#[group(skip)]
pub struct Renames {
    /// Give a database (DB=DB) or a collection (DB.COLLECTION=DB.COLLECTION) another name on the
    /// target. It may be repeated
    #[arg(long, value_name = "FROM=TO", value_parser = parse_rule)]
    rename: Vec<(String, String)>,
}

impl Renames {
    /// Exits with a usage error if a rule is invalid.
    #[cfg_attr(not(feature = "mongodb"), expect(dead_code))]
    pub fn build_renames(&self) -> NamespaceRenames {
        let mut rules = self.rename.iter();
        rules
            .try_fold(NamespaceRenames::new(), |renames, (from, to)| {
                renames.rename(from, to)
            })
            .unwrap_or_else(|error| {
                clap::Error::raw(ErrorKind::ValueValidation, format!("{error}\n")).exit()
            })
    }
}

fn parse_rule(rule: &str) -> Result<(String, String)> {
    match Vec::from_iter(rule.split('='))[..] {
        [from, to] => Ok((from.into(), to.into())),
        _ => bail!("give FROM=TO, with exactly one ="),
    }
}
