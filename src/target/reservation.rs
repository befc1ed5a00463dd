//! Creating a managed collection so that a job never mistakes another client's for its own.
//!
//! `create` cannot distinguish a repeated command from a name that another client has taken. So a
//! job first creates a placeholder that only it can have created, then records its ownership, and
//! then turns the placeholder into the real collection with idempotent commands.
//!
//! | For | The placeholder has | It is finished by |
//! |---|---|---|
//! | A collection | A name with the job's identity | A rename, which fails if the name is taken |
//! | A view | That identity as `viewOn` | `collMod` |
//! | A time series, which cannot be renamed | An `expireAfterSeconds` derived from that identity | `collMod` |

use bson::{Uuid, doc};

use super::catalog::{Plan, TargetCatalog};
use super::metadata::CollectionMetadata;
use super::state_collection::StateCollection;
use crate::catalog::command::Command;
use crate::catalog::commands::{
    create_without_indexes, modify_collection, modify_view, rename_collection,
};
use crate::catalog::spec::{Collection, EXPIRY};
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::RawDoc;

#[derive(Debug)]
pub(crate) struct Reservation {
    /// For a time series, that of its buckets.
    pub namespace: TargetNamespace,
    /// What is stored once the placeholder exists. It has an `origin`.
    pub metadata: CollectionMetadata,
    pub placeholder: TargetNamespace,
    /// `false` for a `system.` collection, which can have no marker and is accepted if it is empty.
    pub(super) has_marker: bool,
    pub create_commands: Vec<Command>,
    /// They run once the ownership is recorded.
    pub finish_commands: Vec<Command>,
}

impl Reservation {
    /// `created` is the name that `create` takes for `namespace`.
    pub fn new(
        state: &StateCollection,
        namespace: &TargetNamespace,
        created: &TargetNamespace,
        options: &RawDoc,
        metadata: CollectionMetadata,
    ) -> Reservation {
        let (mut created, mut placeholder) = (created.clone(), created.clone());
        let (mut initial_options, mut finish_commands) = (options.clone(), Vec::new());
        let has_marker = !created.is_system();
        if options.contains("viewOn") {
            initial_options.extend(&doc! { "viewOn": format_marker(state), "pipeline": [] }.into());
            finish_commands.push(modify_view(&created, options));
        } else if has_marker && options.contains("timeseries") {
            placeholder = created.to_buckets();
            initial_options.insert(EXPIRY, derive_marker_expiry(state));
            finish_commands.push(modify_collection(&created, doc! { EXPIRY: "off" }));
        } else if has_marker {
            let suffix = metadata.get_source_uuid().unwrap_or_default();
            placeholder = created.with_collection(&format!("{}.{suffix}", format_marker(state)));
            finish_commands.push(rename_collection(&placeholder, &created, false));
            created = placeholder.clone();
        }
        Reservation {
            namespace: namespace.clone(),
            metadata,
            placeholder,
            has_marker,
            create_commands: create_without_indexes(&created, &initial_options),
            finish_commands,
        }
    }

    /// Plans to record the ownership of the placeholder with `target_uuid`, and to finish it.
    pub fn plan_finish(
        &self,
        target_uuid: Option<Uuid>,
        catalog: &mut TargetCatalog,
        plan: &mut Plan,
    ) {
        let mut metadata = self.metadata.clone();
        metadata.origin.get_or_insert_default().target_uuid = target_uuid;
        catalog.set_metadata(&self.namespace, metadata, plan);
        catalog.invalidate(&self.namespace);
        plan.commands.extend_from_slice(&self.finish_commands);
    }
}

/// Whether the job of `state` created `found`, and has not finished it.
pub(crate) fn is_placeholder(
    state: &StateCollection,
    name: &TargetNamespace,
    found: &Collection,
) -> bool {
    let (marker, expiry) = (format_marker(state), found.options.get_number(EXPIRY));
    name.collection().starts_with(&marker)
        || found.options.get_str("viewOn") == Some(&marker)
        || (name.is_buckets() && expiry == Some(derive_marker_expiry(state).into()))
}

fn format_marker(state: &StateCollection) -> String {
    format!("tmp.oplog_spool.{}", state.name())
}

/// Between 31 and 48 years, since the server rejects more than the time since 1970.
fn derive_marker_expiry(state: &StateCollection) -> i32 {
    1_000_000_001 + (crc32fast::hash(state.name().as_bytes()) % 500_000_000).cast_signed()
}
