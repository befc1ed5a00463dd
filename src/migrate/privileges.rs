//! Whether a user has every privilege that a migration needs, checked without any write.

use std::collections::BTreeSet;

use bson::doc;

use crate::format::fields::Fields;
use crate::mongo::error::{CommandResult, Side, UNAUTHORIZED};
use crate::mongo::session::Session;
use crate::oplog::NamespaceFilter;
use crate::oplog::namespace::STATE_DATABASE;
use crate::oplog::raw_doc::RawDoc;

const READ_ACTIONS: &[&str] = &["find", "listCollections", "listIndexes", "collStats"];
const STATE_ACTIONS: &[&str] = &[
    "find",
    "insert",
    "update",
    "remove",
    "createCollection",
    "dropCollection",
];
const WRITE_ACTIONS: &[&str] = &[
    "bypassDocumentValidation",
    "changeStream",
    "collMod",
    "convertToCapped",
    "createIndex",
    "dropDatabase",
    "dropIndex",
    "listCollections",
    "listIndexes",
    "renameCollectionSameDB",
];

const USER_ACTIONS: &[&str] = &[
    "createRole",
    "createUser",
    "dropRole",
    "dropUser",
    "grantRole",
    "revokeRole",
];
const SHARDING_ACTIONS: &[&str] = &["enableSharding", "moveChunk", "splitChunk"];

#[derive(Clone, Copy)]
enum Resource<'a> {
    Cluster,
    /// The empty name stands for every database.
    Database(&'a str),
    /// A `system.` collection, which no privilege on its database covers.
    AdminCollection(&'a str),
}

/// Describes a privilege that the user lacks, and which roles to grant.
pub(super) fn find_privilege_problem(
    session: &mut Session,
    filter: &NamespaceFilter,
) -> CommandResult<Option<String>> {
    let side = session.side;
    find_missing_privilege(
        session,
        &list_required_actions(side, filter),
        side.required_roles(),
    )
}

/// The same for the privileges with which it shards the target's collections.
pub(crate) fn find_sharding_privilege_problem(
    target: &mut Session,
    filter: &NamespaceFilter,
) -> CommandResult<Option<String>> {
    let mut required = vec![(Resource::Database("config"), &["find", "update"][..])];
    required.extend(list_database_resources(filter).map(|it| (it, SHARDING_ACTIONS)));
    find_missing_privilege(
        target,
        &required,
        "the role clusterManager too, to shard its collections",
    )
}

/// The same for the privileges with which it copies users and roles.
pub(crate) fn find_user_privilege_problem(session: &mut Session) -> CommandResult<Option<String>> {
    let mut required = Vec::from(
        ["system.users", "system.roles"].map(|it| (Resource::AdminCollection(it), &["find"][..])),
    );
    let mut roles = Side::Source.required_roles();
    if session.side == Side::Target {
        required.extend([
            (Resource::Database(""), USER_ACTIONS),
            (Resource::Database("admin"), STATE_ACTIONS),
        ]);
        roles = "the roles userAdminAnyDatabase and readWriteAnyDatabase, to create users";
    }
    find_missing_privilege(session, &required, roles)
}

fn find_missing_privilege(
    session: &mut Session,
    required: &[(Resource<'_>, &[&str])],
    roles: &str,
) -> CommandResult<Option<String>> {
    let side = session.side;
    let status = read_connection_status(session)?;
    let Some(users) = status.get_docs("authInfo.authenticatedUsers") else {
        return Err(side.permanent_error("its connectionStatus has no field `authInfo`"));
    };
    if users.is_empty() {
        let problem = format!("the {side}'s URI must name a user who has {roles}");
        return match session.run_admin(doc! { "listDatabases": 1, "nameOnly": true }) {
            Err(error) if error.has_code(&[UNAUTHORIZED]) => Ok(Some(problem)),
            result => result.map(|_| None),
        };
    }
    let privileges = status.get_docs("authInfo.authenticatedUserPrivileges");
    for &(resource, actions) in required {
        let is_granted = |action| {
            privileges
                .iter()
                .flatten()
                .any(|it| grants_action(it, resource, action))
        };
        if let Some(action) = actions.iter().find(|action| !is_granted(action)) {
            let scope = match resource {
                Resource::Cluster => "the cluster".into(),
                Resource::AdminCollection(name) => format!("admin.{name}"),
                Resource::Database("") => "every database".into(),
                Resource::Database(name) => format!("the database {name:?}"),
            };
            return Ok(Some(format!(
                "the {side}'s user lacks the privilege {action} on {scope}: grant it {roles}"
            )));
        }
    }
    Ok(None)
}

/// Whether the user may perform `action` on the cluster. Without authentication, anyone may.
pub(super) fn has_cluster_action(session: &mut Session, action: &str) -> CommandResult<bool> {
    let status = read_connection_status(session)?;
    let users = status.get_docs("authInfo.authenticatedUsers");
    let privileges = status.get_docs("authInfo.authenticatedUserPrivileges");
    let is_granted = |privilege| grants_action(privilege, Resource::Cluster, action);
    Ok(users.is_some_and(|it| it.is_empty()) || privileges.iter().flatten().any(is_granted))
}

fn read_connection_status(session: &mut Session) -> CommandResult<RawDoc> {
    session.run_admin(doc! { "connectionStatus": 1, "showPrivileges": true })
}

fn list_database_resources(filter: &NamespaceFilter) -> impl Iterator<Item = Resource<'_>> {
    let mut databases: BTreeSet<_> = filter.list_included_databases().collect();
    if databases.is_empty() {
        databases.insert("");
    }
    databases.into_iter().map(Resource::Database)
}

fn list_required_actions(
    side: Side,
    filter: &NamespaceFilter,
) -> Vec<(Resource<'_>, &'static [&'static str])> {
    let mut required = Vec::new();
    for database in list_database_resources(filter) {
        match side {
            Side::Source => required.push((database, READ_ACTIONS)),
            Side::Target => required.extend([(database, STATE_ACTIONS), (database, WRITE_ACTIONS)]),
        }
    }
    required.push((Resource::Database("admin"), &["listCollections"]));
    match side {
        Side::Source => required.extend([
            (Resource::Database("local"), &["find"][..]),
            (Resource::Database("config"), &["find"]),
            (
                Resource::Cluster,
                &["listDatabases", "serverStatus", "useUUID"],
            ),
        ]),
        Side::Target => required.push((Resource::Database(STATE_DATABASE), STATE_ACTIONS)),
    }
    required
}

fn grants_action(privilege: &RawDoc, resource: Resource<'_>, action: &str) -> bool {
    let scope = ["resource.db", "resource.collection"].map(|path| privilege.get_str(path));
    let covers_resource = match (resource, scope) {
        (Resource::Cluster, _) => privilege.contains("resource.cluster"),
        (Resource::AdminCollection(name), [database, collection]) => {
            matches!(database, Some("" | "admin")) && collection == Some(name)
        }
        // "Every database" excludes these two.
        (Resource::Database(name), [Some(""), Some("")]) => !matches!(name, "local" | "config"),
        (Resource::Database(name), scope) => scope == [Some(name), Some("")],
    };
    let actions = Fields::of(privilege.get("actions").map_or(&[], |array| array.value));
    let mut actions = actions.filter_map(|granted| granted.text());
    (covers_resource || privilege.contains("resource.anyResource"))
        && actions.any(|granted| granted == action.as_bytes() || granted == b"anyAction")
}
