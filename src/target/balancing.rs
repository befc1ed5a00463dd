//! Keeping a sharded target's balancer away from a managed collection. A chunk migration leaves
//! orphans, whose `_id`s and unique keys would reject later writes.

use bson::{Document, Uuid, doc};

use super::catalog::{Plan, TargetCatalog};
use crate::catalog::command::Command;

fn build_update(target_uuid: Option<Uuid>, change: Document) -> Command {
    let update = doc! { "q": { "uuid": target_uuid }, "u": change };
    Command::new(
        "config",
        doc! { "update": "collections", "updates": [update] },
    )
}

pub(crate) fn pause_balancing(target_uuid: Option<Uuid>) -> Command {
    build_update(target_uuid, doc! { "$set": { "noBalance": true } })
}

pub(crate) fn resume_balancing(target_uuid: Option<Uuid>) -> Command {
    build_update(target_uuid, doc! { "$unset": { "noBalance": true } })
}

/// Plans to give the balancer every collection that the job has taken from it.
pub(crate) fn plan_resume_balancing(catalog: &mut TargetCatalog, plan: &mut Plan) {
    for (name, mut metadata) in catalog.list_metadata() {
        if let Some(origin) = metadata.origin.as_mut().filter(|it| it.is_balancing_paused) {
            origin.is_balancing_paused = false;
            plan.commands.push(resume_balancing(origin.target_uuid));
            catalog.set_metadata(&name, metadata, plan);
        }
    }
}
