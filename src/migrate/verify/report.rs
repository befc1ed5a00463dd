//! Turning failed checks into a migration's error.

use super::queue::{Problem, Suspect};
use super::store::write_differences;
use crate::compare::report::Findings;
use crate::migrate::context::MigrationContext;
use crate::migrate::error::{MigrateError, Result};

/// Fails unless `suspects` is empty. A difference can be the cause of a rejection, so it comes first.
pub(super) fn report_suspects(context: &MigrationContext, suspects: Vec<Suspect>) -> Result<()> {
    let (mut findings, mut rejection) = (Findings::default(), None);
    for suspect in suspects {
        match suspect.problem {
            Problem::Differences(found) => findings.merge(found),
            Problem::Rejection(error) => rejection = Some(error),
            Problem::Inconclusive => {}
        }
    }
    report_findings(context, findings)?;
    rejection.map_or(Ok(()), |error| Err(error.into()))
}

pub(super) fn report_findings(context: &MigrationContext, findings: Findings) -> Result<()> {
    if findings.is_empty() {
        return Ok(());
    }
    let differences = findings.into_differences();
    if let Err(error) = write_differences(context.dir, &differences) {
        tracing::warn!("the differences were not stored for the status: {error}");
    }
    Err(MigrateError::Different { differences })
}
