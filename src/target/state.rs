//! The state that is stored on the target, and the transactions that change it.

use std::mem;

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};

use super::balancing::plan_resume_balancing;
use super::capped::plan_restore_limits;
use super::catalog::{METADATA_PREFIX, Plan, TargetCatalog};
use super::checkpoint::{ApplyMode, Checkpoint};
use super::error::{ReplayError, Result};
use super::state_collection::StateCollection;
use super::ttl::plan_arm_ttls;
use crate::catalog::command::Command;
use crate::catalog::commands::create_collection;
use crate::catalog::spec::Collection;
use crate::mongo::error::CommandError;
use crate::mongo::session::Session;
use crate::mongo::workers::run_parallel;
use crate::oplog::namespace::{STATE_DATABASE, TargetNamespace};
use crate::oplog::position::Position;
use crate::oplog::raw_doc::RawDoc;

const PENDING_PART_LEN: usize = 8 << 20;
/// That of MongoDB 5.1, the first whose `collMod` can turn a plain index into a TTL index.
const TTL_CONVERSION_WIRE_VERSION: i32 = 14;

/// The only writer of one source's checkpoint, until another takes it over.
pub(crate) struct TargetState {
    pub session: Session,
    pub catalog: TargetCatalog,
    /// As last committed.
    pub checkpoint: Checkpoint,
    source: String,
}

pub(crate) fn read_checkpoint(
    session: &mut Session,
    collection: &StateCollection,
    source: &str,
) -> Result<Option<Checkpoint>> {
    let find = collection.build_find(doc! { "_id": format_checkpoint_id(source) });
    let found = session.find_all(STATE_DATABASE, find)?.pop();
    found.map(|it| parse_checkpoint(it.as_bytes())).transpose()
}

/// Replaces the contents of `catalog` with the stored metadata.
pub(crate) fn load_catalog(session: &mut Session, catalog: &mut TargetCatalog) -> Result<()> {
    let filter = doc! { "_id": { "$regex": format!("^{METADATA_PREFIX}") } };
    let find = catalog.state_collection.build_find(filter);
    catalog.load_metadata(&session.find_all(STATE_DATABASE, find)?)
}

fn parse_checkpoint(bytes: &[u8]) -> Result<Checkpoint> {
    bson::deserialize_from_slice(bytes).map_err(ReplayError::invalid_state)
}

fn format_checkpoint_id(source: &str) -> String {
    format!("position {source}")
}

fn format_pending_id(source: &str, part: u32) -> String {
    format!("pending {source} {part:06}")
}

impl TargetState {
    /// Makes any other writer of the checkpoint fail at its next commit.
    pub fn take_over(
        mut session: Session,
        mut catalog: TargetCatalog,
        source: &str,
        may_change_filter: bool,
    ) -> Result<TargetState> {
        catalog.is_sharded = session.client.is_sharded;
        let (collection, filter) = (&catalog.state_collection, catalog.mapper.to_string());
        match read_checkpoint(&mut session, collection, source)? {
            Some(old) if old.filter != filter && !may_change_filter => {
                let reason = format!(
                    "it was reached with {}, and this run has {filter}",
                    old.filter
                );
                return Err(ReplayError::CannotResume { reason });
            }
            Some(old) => session.kill_session(&old.session)?,
            // Through `mongos`, a transaction cannot always create a collection.
            None => create_collection(&collection.to_namespace(), &RawDoc::default())
                .execute(&mut session)?,
        }
        let mut initial = bson::serialize_to_document(&Checkpoint::default()).expect("it is valid");
        initial.insert("filter", filter);
        initial.remove("owner");
        initial.remove("session");
        let fence = doc! { "owner": bson::Uuid::new().to_string(), "session": session.id() };
        let mut state = TargetState {
            session,
            catalog,
            checkpoint: Checkpoint::default(),
            source: source.into(),
        };
        state.claim_checkpoint(doc! {
            "query": { "_id": format_checkpoint_id(source) },
            "update": { "$set": fence, "$setOnInsert": initial },
            "upsert": true,
        })?;
        Ok(state)
    }

    /// After a failure with an unknown outcome: ends the old session's operations, reads how far
    /// they got, and completes the last commit.
    pub fn reconnect(&mut self) -> Result<()> {
        let old_id = self.session.id();
        // The old session is dropped last, or the driver would reuse it.
        self.session = self.session.fork()?;
        self.session.kill_session(&old_id)?;
        // They differ if an earlier attempt to reconnect failed.
        if self.checkpoint.session != old_id {
            self.session.kill_session(&self.checkpoint.session)?;
        }
        let update = doc! { "$set": { "session": self.session.id() } };
        self.claim_checkpoint(doc! { "query": self.build_owner_filter(), "update": update })?;
        self.repeat_pending()
    }

    /// The write waits for any transaction on the checkpoint and for a majority, so the checkpoint
    /// that it returns is final.
    fn claim_checkpoint(&mut self, arguments: Document) -> Result<()> {
        let mut body = doc! { "findAndModify": self.state_collection().name(), "new": true };
        body.extend(arguments);
        let body = Command::new(STATE_DATABASE, body).with_majority();
        let reply = self.session.run_command(STATE_DATABASE, body)?;
        let document = reply.get("value").and_then(|value| value.document());
        self.checkpoint = parse_checkpoint(document.ok_or(ReplayError::TakenOver)?)?;
        load_catalog(&mut self.session, &mut self.catalog)
    }

    fn build_owner_filter(&self) -> Document {
        doc! { "_id": format_checkpoint_id(&self.source), "owner": &self.checkpoint.owner }
    }

    pub fn state_collection(&self) -> &StateCollection {
        &self.catalog.state_collection
    }

    pub fn position(&self) -> Position {
        self.checkpoint.position
    }

    pub fn mode(&self) -> ApplyMode {
        self.checkpoint.get_mode(self.state_collection())
    }

    pub fn find_collection(&mut self, name: &TargetNamespace) -> Result<Option<Collection>> {
        self.catalog.find_collection(&mut self.session, name)
    }

    /// The documents of the state collection that match `filter`, up to `limit` unless that is 0.
    pub fn find_documents(&mut self, filter: Document, limit: i32) -> Result<Vec<RawDoc>> {
        let mut find = self.state_collection().build_find(filter);
        find.insert("limit", limit);
        Ok(self.session.find_all(STATE_DATABASE, find)?)
    }

    /// Runs `body` in a transaction that also stores `new`, if this is still the owner. `body`
    /// returns the commands that cannot be part of a transaction. They are stored in it and
    /// returned, and the caller must run them before the next commit.
    pub fn commit_transaction<E: From<ReplayError> + From<CommandError>>(
        &mut self,
        mut new: Checkpoint,
        body: impl FnOnce(&mut Session, &TargetCatalog) -> Result<Vec<Command>, E>,
    ) -> Result<Vec<Command>, E> {
        let (owner_filter, state) = (self.build_owner_filter(), &self.catalog.state_collection);
        let write_checkpoint = |session: &mut Session, new: &Checkpoint| {
            let mut update = RawDoc::from(doc! { "q": &owner_filter });
            update.insert_doc("u", &RawDoc::serialize_from(new));
            let reply = session.run_command(STATE_DATABASE, state.build_update(&[update]).body)?;
            (reply.get_number("n") == Some(1.0)).ok_or(ReplayError::TakenOver)
        };
        let pending = self.session.run_transaction(|session| {
            new.pending_parts = 0;
            // It comes first, so that a replaced writer gets no further.
            write_checkpoint(session, &new)?;
            let (pending, mut changes) = (body(session, &self.catalog)?, Vec::new());
            if !pending.is_empty() {
                for part in Command::encode_all(&pending)
                    .as_bytes()
                    .chunks(PENDING_PART_LEN)
                {
                    let (subtype, bytes) = (BinarySubtype::Generic, part.to_vec());
                    let id = format_pending_id(&self.source, new.pending_parts);
                    changes.push(
                        state
                            .build_upsert(&id, &doc! { "bytes": Binary { subtype, bytes } }.into()),
                    );
                    new.pending_parts += 1;
                }
                write_checkpoint(session, &new)?;
            }
            for part in new.pending_parts..self.checkpoint.pending_parts {
                changes.push(
                    state.build_delete(doc! { "_id": format_pending_id(&self.source, part) }),
                );
            }
            for change in changes {
                session.run_command(STATE_DATABASE, change.body)?;
            }
            Ok::<_, E>(pending)
        })?;
        self.checkpoint = new;
        Ok(pending)
    }

    /// Commits `plan` with `new`, and returns its commands without running them.
    pub fn store_plan(&mut self, new: Checkpoint, plan: Plan) -> Result<Vec<Command>> {
        self.commit_transaction(new, |session, catalog| {
            for change in catalog.state_collection.merge_updates(&plan.state_changes) {
                session.run_command(STATE_DATABASE, change.body)?;
            }
            Ok(plan.commands)
        })
    }

    /// Commits `plan` with the changes that `update` makes to the checkpoint, and runs its commands.
    pub fn commit_checkpoint(
        &mut self,
        plan: Plan,
        update: impl FnOnce(&mut Checkpoint),
    ) -> Result<()> {
        let mut new = self.checkpoint.clone();
        update(&mut new);
        let pending = self.store_plan(new, plan)?;
        self.execute_all(&pending)
    }

    /// Commits and runs `plan` unless it is empty, and leaves it empty.
    pub fn commit_plan(&mut self, plan: &mut Plan) -> Result<()> {
        if plan.count_commands() == 0 {
            return Ok(());
        }
        self.commit_checkpoint(mem::take(plan), |_| {})
    }

    /// Removes the stored commands, so that a later run does not repeat them over newer changes.
    pub fn clear_pending(&mut self) -> Result<()> {
        if self.checkpoint.pending_parts == 0 {
            return Ok(());
        }
        self.commit_checkpoint(Plan::default(), |_| {})
    }

    /// Runs the stored commands again, since a failure may have come before any of them.
    pub fn repeat_pending(&mut self) -> Result<()> {
        let pending = self.read_pending()?;
        self.execute_all(&pending)
    }

    pub fn read_pending(&mut self) -> Result<Vec<Command>> {
        let mut bytes = Vec::new();
        for part in 0..self.checkpoint.pending_parts {
            let id = format_pending_id(&self.source, part);
            let found = self.find_documents(doc! { "_id": &id }, 1)?.pop();
            match found.and_then(|part| part.get_bson("bytes")) {
                Some(Bson::Binary(part)) => bytes.extend(part.bytes),
                _ => return Err(ReplayError::invalid_state(format!("{id:?} is missing"))),
            }
        }
        if bytes.is_empty() {
            return Ok(Vec::new());
        }
        let commands = Command::decode_all(&bytes);
        commands.ok_or_else(|| ReplayError::invalid_state("its pending commands are malformed"))
    }

    pub fn execute_all(&mut self, commands: &[Command]) -> Result<()> {
        let result = commands
            .iter()
            .try_for_each(|it| it.execute(&mut self.session));
        result.map_err(|error| self.attribute_error(error))
    }

    /// Attributes a rejection to the last applied entry.
    fn attribute_error(&self, error: CommandError) -> ReplayError {
        match self.position().applied {
            Some(entry) => ReplayError::from(error).with_entry(entry),
            None => error.into(),
        }
    }

    /// Runs a job's last plan, with each `collMod` first and in parallel. No later run can end their
    /// sessions, so they must be harmless whenever they arrive. A plan of only those is not stored,
    /// since a later run can derive it again from the unchanged metadata.
    pub fn run_final_plan(&mut self, plan: Plan) -> Result<()> {
        let is_parallel = |command: &Command| command.body.contains("collMod");
        let commands = match plan.commands.iter().all(is_parallel) {
            true => plan.commands,
            false => self.store_plan(self.checkpoint.clone(), plan)?,
        };
        let (parallel, serial): (Vec<_>, Vec<_>) = commands.into_iter().partition(is_parallel);
        let mut workers = self.session.fork_command_workers(parallel.len())?;
        run_parallel(&mut workers, &parallel, |worker, command| {
            command.execute(worker)
        })
        .map_err(|error| self.attribute_error(error))?;
        self.execute_all(&serial)
    }

    /// Plans to restore the limits of capped collections, and the TTLs if `arms_ttls` is set.
    pub fn plan_restore_settings(&mut self, arms_ttls: bool) -> Result<Plan> {
        let mut plan = Plan::default();
        plan_restore_limits(&mut self.catalog, &mut plan);
        if arms_ttls {
            let can_convert = self.session.client.wire_version >= TTL_CONVERSION_WIRE_VERSION;
            plan_arm_ttls(&mut self.catalog, &mut self.session, can_convert, &mut plan)?;
            plan_resume_balancing(&mut self.catalog, &mut plan);
        }
        Ok(plan)
    }
}
