//! Copying the users and roles of the selected databases, with their credentials.
//!
//! It happens at the cutover, and is undone if that fails. A copy is never overwritten, so an earlier
//! one could keep a password or a grant that the source has revoked since.

use std::collections::{BTreeMap, BTreeSet};

use bson::doc;
use serde::{Deserialize, Serialize};

use super::error::{MigrateError, Result, format_names};
use super::grants::GrantMapper;
use super::privileges::find_user_privilege_problem;
use crate::catalog::command::Command;
use crate::catalog::commands::{delete_all_documents, drop_collection};
use crate::catalog::spec::Collection;
use crate::mongo::error::{CommandResult, Side};
use crate::mongo::session::Session;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::{STATE_DATABASE, TargetNamespace};
use crate::oplog::raw_doc::RawDoc;
use crate::target::state_collection::StateCollection;
use crate::target::writer::Writer;

/// The stored documents of users or of roles, by `_id`, which is `db.name`.
type Principals = BTreeMap<String, RawDoc>;

/// How the server stores users, or roles.
struct Kind {
    name_key: &'static str,
    /// It is also the `_id` under which the state collection lists the copies.
    plural: &'static str,
    merge_key: &'static str,
    drop_command: &'static str,
}

/// Users refer to roles, which therefore come first.
const KINDS: [Kind; 2] = [
    Kind {
        name_key: "role",
        plural: "roles",
        merge_key: "tempRolesCollection",
        drop_command: "dropRole",
    },
    Kind {
        name_key: "user",
        plural: "users",
        merge_key: "tempUsersCollection",
        drop_command: "dropUser",
    },
];

/// A source's documents of `system.roles` and `system.users`. The field names are a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct UserCatalog {
    roles: Vec<RawDoc>,
    users: Vec<RawDoc>,
}

impl UserCatalog {
    /// Reads those of the databases that `mapper` selects.
    pub fn read(source: &mut Session, mapper: &NamespaceMapper) -> CommandResult<UserCatalog> {
        let grants = GrantMapper::new(mapper);
        let [roles, users] = KINDS.map(|kind| {
            let mut documents = Vec::from_iter(kind.read_all(source)?.into_values());
            documents.retain(|it| it.get_str("db").is_none_or(|db| grants.is_selected(db)));
            CommandResult::Ok(documents)
        });
        Ok(UserCatalog {
            roles: roles?,
            users: users?,
        })
    }

    fn iter_kinds(&self) -> impl Iterator<Item = (Kind, &Vec<RawDoc>)> {
        KINDS.into_iter().zip([&self.roles, &self.users])
    }
}

/// Checks that [`copy_users`] can run, warns of what it would leave out, and returns how many users
/// and roles it would copy.
pub(super) fn check_users(
    source: &mut Session,
    target: &mut Session,
    mapper: &NamespaceMapper,
) -> Result<usize> {
    let problems = [
        find_user_privilege_problem(source)?,
        find_user_privilege_problem(target)?,
    ];
    let problems = Vec::from_iter(problems.into_iter().flatten());
    if !problems.is_empty() {
        return Err(MigrateError::Unauthorized { problems });
    }
    count_missing_users(&UserCatalog::read(source, mapper)?, target, mapper)
}

/// Warns of what [`copy_users`] would leave out, and returns how many users and roles it would copy.
pub(crate) fn count_missing_users(
    source: &UserCatalog,
    target: &mut Session,
    mapper: &NamespaceMapper,
) -> Result<usize> {
    let mut count = 0;
    for (kind, documents) in source.iter_kinds() {
        count += kind.list_missing(documents, target, mapper)?.len();
    }
    Ok(count)
}

/// Gives the target each selected user and role that it lacks.
pub(crate) fn copy_users(
    source: &UserCatalog,
    target: &mut Session,
    mapper: &NamespaceMapper,
    state: &StateCollection,
) -> Result<()> {
    let staging = build_staging_name(state);
    for (kind, documents) in source.iter_kinds() {
        let missing = kind.list_missing(documents, target, mapper)?;
        if missing.is_empty() {
            continue;
        }
        let copies = Vec::from_iter(missing.iter().map(|(id, it)| format_copy(id, it)));
        state
            .build_upsert(kind.plural, &doc! { "copies": copies }.into())
            .execute(target)?;
        let merged = kind.merge_documents(target, &staging, &missing);
        merged.and(clear_staging(target, &staging))?;
    }
    Ok(())
}

/// Drops the copies that an unfinished cutover has made, unless another client has changed them.
pub(crate) fn remove_copied_users(
    target: &mut Session,
    state: &StateCollection,
) -> CommandResult<()> {
    let filter = doc! { "_id": { "$in": KINDS.map(|it| it.plural).to_vec() } };
    let lists = target.find_all(STATE_DATABASE, state.build_find(filter.clone()))?;
    if lists.is_empty() {
        return Ok(());
    }
    clear_staging(target, &build_staging_name(state))?;
    // Dropping a role changes the users that have it.
    for kind in KINDS.iter().rev() {
        let list = lists
            .iter()
            .find(|it| it.get_str("_id") == Some(kind.plural));
        let copies = list.and_then(|it| it.get_bson("copies"));
        let copies = BTreeSet::from_iter(
            copies
                .iter()
                .filter_map(|it| it.as_array())
                .flatten()
                .filter_map(|it| it.as_str()),
        );
        for (id, document) in kind.read_all(target)? {
            if copies.contains(format_copy(&id, &document).as_str()) {
                let command = doc! { kind.drop_command: document.get_str(kind.name_key) };
                Command::new(document.get_str("db").unwrap_or_default(), command)
                    .execute(target)?;
            }
        }
    }
    state.build_delete(filter).execute(target)
}

/// Identifies one version of a user or a role, without its password hashes.
fn format_copy(id: &str, document: &RawDoc) -> String {
    format!("{:08x} {id}", crc32fast::hash(document.as_bytes()))
}

/// No change stream shows the database `admin`, and a cluster merges only from there.
fn build_staging_name(state: &StateCollection) -> TargetNamespace {
    TargetNamespace::new("admin", &format!("tmp.oplog_spool.{}", state.name()))
}

/// A sharded cluster drops no collection of `admin`.
fn clear_staging(target: &mut Session, staging: &TargetNamespace) -> CommandResult<()> {
    match target.client.is_sharded {
        true => delete_all_documents(staging).execute(target),
        false => drop_collection(staging).execute(target),
    }
}

impl Kind {
    fn read_all(&self, session: &mut Session) -> CommandResult<Principals> {
        let documents =
            session.find_all("admin", doc! { "find": format!("system.{}", self.plural) })?;
        Ok(documents.into_iter().map(|it| (get_id(&it), it)).collect())
    }

    /// The source's selected documents that the target lacks, with the target's names.
    fn list_missing(
        &self,
        source: &[RawDoc],
        target: &mut Session,
        mapper: &NamespaceMapper,
    ) -> Result<Principals> {
        let (mut grants, existing) = (GrantMapper::new(mapper), self.read_all(target)?);
        let (mut missing, mut kept) = (Principals::new(), Vec::new());
        for document in source.iter().cloned() {
            let id = get_id(&document);
            let reject = |reason| MigrateError::Refused {
                problems: vec![format!(
                    "the {} {id:?} cannot be copied: {reason}",
                    self.name_key
                )],
            };
            if let Some(mapped) = grants
                .map_principal(document, self.name_key)
                .map_err(reject)?
            {
                let id = get_id(&mapped);
                match existing.get(&id) {
                    None => _ = missing.insert(id, mapped),
                    Some(found) if *found != mapped => kept.push(id),
                    Some(_) => {}
                }
            }
        }
        if !kept.is_empty() {
            tracing::warn!(
                "the target's own {} differ from the source's, and are not replaced: {}",
                self.plural,
                format_names(&kept)
            );
        }
        if !grants.omitted_databases.is_empty() {
            let databases = format_names(&Vec::from_iter(grants.omitted_databases));
            tracing::warn!(
                "{} are copied without their grants on these databases, which are not selected: {databases}",
                self.plural
            );
        }
        Ok(missing)
    }

    /// Only this command takes password hashes. Without `drop` it replaces nothing.
    fn merge_documents(
        &self,
        target: &mut Session,
        staging: &TargetNamespace,
        documents: &Principals,
    ) -> CommandResult<()> {
        let writer = Writer::new(staging, &Collection::default());
        let bytes = Vec::from_iter(documents.values().map(RawDoc::as_bytes));
        writer
            .build_inserts(&bytes, false)
            .try_for_each(|(it, _)| it.execute(target))?;
        let merge = doc! { "_mergeAuthzCollections": 1, self.merge_key: staging.as_str(), "db": "", "drop": false };
        Command::new("admin", merge).execute(target)?;
        // The command only logs a document that it cannot store.
        let existing = self.read_all(target)?;
        let lost = Vec::from_iter(
            documents
                .keys()
                .filter(|it| !existing.contains_key(*it))
                .cloned(),
        );
        let explain = || {
            format!(
                "it did not store the {} {}: see its log",
                self.plural,
                format_names(&lost)
            )
        };
        lost.is_empty()
            .ok_or_else(|| Side::Target.permanent_error(explain()))
    }
}

fn get_id(document: &RawDoc) -> String {
    document.get_str("_id").unwrap_or_default().into()
}
