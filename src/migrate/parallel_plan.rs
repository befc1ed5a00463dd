//! Committing the plans of many collections together, and running them in parallel.

use std::mem;

use bson::Timestamp;

use super::error::Result;
use super::ownership::{MAX_COMMANDS_PER_COMMIT, start_writers};
use crate::mongo::workers::run_parallel;
use crate::oplog::position::EntryId;
use crate::replay::ReplayError;
use crate::target::catalog::Plan;
use crate::target::state::TargetState;

/// No two plans may concern one collection. Each has the source's entry to name if it is rejected.
pub(super) fn commit_in_parallel(
    state: &mut TargetState,
    plans: Vec<(Plan, Option<Timestamp>)>,
) -> Result<()> {
    let job_count = plans.iter().filter(|it| !it.0.commands.is_empty()).count();
    let mut writers = if job_count > 0 {
        start_writers(state, job_count)?
    } else {
        Vec::new()
    };
    let (mut combined, mut jobs, mut plans) =
        (Plan::default(), Vec::new(), plans.into_iter().peekable());
    while let Some((plan, ts)) = plans.next() {
        combined.state_changes.extend(plan.state_changes);
        combined.commands.extend_from_slice(&plan.commands);
        jobs.push((plan.commands, ts));
        if combined.count_commands() >= MAX_COMMANDS_PER_COMMIT || plans.peek().is_none() {
            state.store_plan(state.checkpoint.clone(), mem::take(&mut combined))?;
            run_parallel(
                &mut writers,
                &mem::take(&mut jobs),
                |writer, (commands, ts)| {
                    let result = commands.iter().try_for_each(|it| it.execute(writer));
                    result.map_err(|error| match *ts {
                        Some(ts) => ReplayError::from(error).with_entry(EntryId { ts, seq: None }),
                        None => error.into(),
                    })
                },
            )?;
        }
    }
    Ok(state.clear_pending()?)
}
