//! A restore's state on the target, and the steps that write there.
//!
//! It manages its collections as a migration does, so each step can be repeated after a failure.

use bson::{Timestamp, Uuid, doc};
use serde::{Deserialize, Serialize};

use super::load::load_documents;
use super::plan::{ExpectedState, RestorePoint};
use super::progress::{RestoreProgress, RestoreStage};
use crate::backup::error::{BackupError, Result, format_ts};
use crate::backup::monitor::Monitor;
use crate::catalog::commands::{drop_collection, modify_collection};
use crate::catalog::listing::list_catalog;
use crate::catalog::spec::{Catalog, Collection};
use crate::migrate::compatibility::find_incompatibilities;
use crate::migrate::error::format_names;
use crate::migrate::index_build::build_indexes;
use crate::migrate::integrity::find_lost;
use crate::migrate::ownership::{fence_writers, find_owned, start_writers};
use crate::migrate::preflight::find_name_conflicts;
use crate::migrate::privileges::find_sharding_privilege_problem;
use crate::migrate::schema_sync::SchemaReconciler;
use crate::migrate::sharding::shard_collections;
use crate::migrate::users::{UserCatalog, copy_users, remove_copied_users};
use crate::mongo::probes::Version;
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{OnTarget, STATE_DATABASE};
use crate::oplog::raw_doc::RawDoc;
use crate::target::catalog::{Plan, TargetCatalog};
use crate::target::checkpoint::{ApplyMode, Checkpoint};
use crate::target::reservation::is_placeholder;
use crate::target::state::{TargetState, load_catalog};
use crate::target::state_collection::StateCollection;

const PLAN_ID: &str = "plan";
const INVALID_OPTIONS: i32 = 72;

/// What an unfinished restore must go on with. The field names are a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct StoredPlan {
    pub snapshot: String,
    pub ts: Timestamp,
    /// It is set once every document has been loaded.
    document_count: Option<u64>,
}

pub(super) struct RestoreTarget {
    pub session: Session,
    pub mapper: NamespaceMapper,
    state_collection: StateCollection,
}

/// An earlier run that has created collections, and has not completed.
pub(super) struct UnfinishedRestore {
    pub plan: StoredPlan,
    names: Vec<String>,
}

impl UnfinishedRestore {
    /// Rejects a run that cannot continue this one, because of `problem`.
    pub fn reject(&self, problem: &str) -> BackupError {
        BackupError::reject(format!(
            "the target has an unfinished restore to {} from the snapshot {:?}, and {problem}. To \
             start again, drop the collections that it has created: {}",
            format_ts(self.plan.ts),
            self.plan.snapshot,
            format_names(&self.names)
        ))
    }
}

impl RestoreTarget {
    /// Restores of one backup that differ in `mapper` are independent of each other.
    pub fn new(session: Session, backup_id: Uuid, mapper: NamespaceMapper) -> RestoreTarget {
        let checksum = crc32fast::hash(mapper.to_string().as_bytes());
        let state_collection =
            StateCollection::Managed(format!("restore-{backup_id}-{checksum:08x}"));
        RestoreTarget {
            session,
            mapper,
            state_collection,
        }
    }

    fn create_catalog(&self) -> TargetCatalog {
        TargetCatalog::new(self.state_collection.clone(), self.mapper.clone())
    }

    fn list_existing(&mut self) -> Result<Catalog<OnTarget>> {
        Ok(list_catalog(
            &mut self.session,
            &self.mapper.build_target_filter(),
            false,
        )?)
    }

    fn find_plan(&mut self) -> Result<Option<StoredPlan>> {
        let find = self.state_collection.build_find(doc! { "_id": PLAN_ID });
        let stored = self.session.find_all(STATE_DATABASE, find)?.pop();
        let plan = stored
            .map(|it| bson::deserialize_from_slice(it.as_bytes()))
            .transpose();
        plan.map_err(|error| {
            BackupError::reject(format!(
                "the restore's state on the target is malformed: {error}"
            ))
        })
    }

    /// An earlier run counts only while the target has any of its collections.
    pub fn find_unfinished(&mut self) -> Result<Option<UnfinishedRestore>> {
        let Some(plan) = self.find_plan()? else {
            return Ok(None);
        };
        let (mut catalog, existing) = (self.create_catalog(), self.list_existing()?);
        load_catalog(&mut self.session, &mut catalog)?;
        let owned = catalog
            .iter_origins()
            .filter(|(name, origin)| find_owned(&existing, name, origin).is_some());
        let names = Vec::from_iter(owned.map(|(name, _)| name.to_logical().as_str().to_owned()));
        Ok((!names.is_empty()).then_some(UnfinishedRestore { plan, names }))
    }

    /// Describes each name of `expected` that is taken, and whatever the target cannot hold.
    pub fn find_problems(&mut self, expected: &ExpectedState) -> Result<Vec<String>> {
        let (catalog, filter) = (&expected.catalog, self.mapper.build_target_filter());
        let collections = catalog
            .collections
            .values()
            .map(|it| (it.name.clone(), it.definition.clone()));
        let views = catalog.views.iter().map(|(name, options)| {
            (
                name.clone(),
                Collection {
                    options: options.clone(),
                    ..Collection::default()
                },
            )
        });
        let mut definitions = Catalog::from_iter(collections.chain(views));
        let mut problems = find_incompatibilities(&definitions, &mut self.session)?;
        let has_sharded = definitions.values().any(|it| it.sharding.is_some());
        for (name, found) in self.list_existing()? {
            if is_placeholder(&self.state_collection, &name, &found) {
                definitions.remove(&name);
            }
        }
        let (conflicts, has_presharded) =
            find_name_conflicts(&mut self.session, &definitions, &filter)?;
        problems.extend(conflicts);
        if self.session.client.is_sharded && (has_sharded || has_presharded) {
            problems.extend(find_sharding_privilege_problem(&mut self.session, &filter)?);
        }
        Ok(problems)
    }

    /// Ends whatever an earlier run or attempt still runs on the target.
    fn take_over(&self) -> Result<TargetState> {
        let mut state =
            TargetState::take_over(self.session.fork()?, self.create_catalog(), "backup", false)?;
        fence_writers(&mut state)?;
        Ok(state)
    }

    /// Discards the state of an earlier run that has left no collection.
    pub fn discard_state(&mut self) -> Result<()> {
        if self.find_plan()?.is_some() {
            self.take_over()?;
            self.drop_state()?;
        }
        Ok(())
    }

    pub fn drop_state(&mut self) -> Result<()> {
        Ok(drop_collection(&self.state_collection.to_namespace()).execute(&mut self.session)?)
    }

    /// Does all that remains but [`RestoreTarget::drop_state`], and returns the number of documents.
    pub fn write_state(
        &mut self,
        point: &RestorePoint,
        expected: &ExpectedState,
        users: Option<&UserCatalog>,
        monitor: &Monitor<RestoreProgress>,
    ) -> Result<u64> {
        let mut state = self.take_over()?;
        state.repeat_pending()?;
        let mut plan = StoredPlan {
            snapshot: point.snapshot.format_name(),
            ts: point.ts,
            document_count: None,
        };
        match self.find_plan()? {
            Some(stored) if (&stored.snapshot, stored.ts) == (&plan.snapshot, plan.ts) => {
                plan = stored
            }
            Some(_) => {
                return Err(BackupError::reject(
                    "another process has begun the same restore for another time",
                ));
            }
            None => {
                state.commit_checkpoint(self.plan_store(&plan), Checkpoint::begin_initial_sync)?
            }
        }
        self.check_collections(&state)?;
        if plan.document_count.is_none() {
            monitor.update(|progress| progress.set_stage(RestoreStage::Creating));
            create_collections(expected, &mut state)?;
            monitor.update(|progress| progress.set_stage(RestoreStage::Loading));
            plan.document_count = Some(load_documents(point, expected, &mut state, monitor)?);
            state.commit_plan(&mut self.plan_store(&plan))?;
        }
        monitor.update(|progress| progress.set_stage(RestoreStage::Indexing));
        if state.mode() == ApplyMode::InitialSync {
            let report = |counts| {
                monitor.update(|it| (it.indexed_collections, it.collections_to_index) = counts)
            };
            build_indexes(&expected.catalog, &mut state, report)?;
        }
        self.check_collections(&state)?;
        remove_copied_users(&mut state.session, &self.state_collection)?;
        if let Some(users) = users {
            copy_users(
                users,
                &mut state.session,
                &self.mapper,
                &self.state_collection,
            )?;
        }
        let settings = state.plan_restore_settings(true)?;
        state.run_final_plan(settings)?;
        Ok(plan.document_count.unwrap_or_default())
    }

    fn plan_store(&self, plan: &StoredPlan) -> Plan {
        let upsert = self
            .state_collection
            .build_upsert(PLAN_ID, &RawDoc::serialize_from(plan));
        Plan {
            state_changes: vec![upsert],
            commands: Vec::new(),
        }
    }

    /// Fails if another client has dropped or replaced a collection of the restore.
    fn check_collections(&mut self, state: &TargetState) -> Result<()> {
        let lost = find_lost(&state.catalog, &self.list_existing()?);
        if lost.is_empty() {
            return Ok(());
        }
        let problem = format!(
            "another client has dropped or replaced {}",
            format_names(&lost)
        );
        Err(match self.find_unfinished()? {
            Some(unfinished) => unfinished.reject(&problem),
            None => BackupError::reject(format!("{problem}: run the restore again")),
        })
    }
}

/// Creates the collections with their options, apart from TTLs and capped limits.
fn create_collections(expected: &ExpectedState, state: &mut TargetState) -> Result<()> {
    let can_lift_limits = state.session.get_feature_version()? >= Version::V6_0;
    SchemaReconciler {
        snapshot: &expected.catalog,
        state,
        can_lift_limits,
    }
    .reconcile_schema(None)?;
    let modified = Vec::from_iter(expected.modifications.iter().filter(|it| !it.1.is_empty()));
    run_parallel(
        &mut start_writers(state, modified.len())?,
        &modified,
        |session, &(&id, changes)| {
            let name = &expected
                .find_collection(id)
                .expect("it has modifications")
                .name;
            for change in changes {
                // An earlier attempt may have set a later granularity, which cannot be reverted.
                let codes: &[i32] = if change.contains("timeseries") {
                    &[INVALID_OPTIONS]
                } else {
                    &[]
                };
                modify_collection(name, change.clone())
                    .ignore_codes(codes)
                    .execute(session)?;
            }
            Result::<()>::Ok(())
        },
    )?;
    if state.session.client.is_sharded {
        shard_collections(&expected.catalog, state, None)?;
    }
    Ok(())
}
