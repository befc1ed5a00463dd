//! Idempotent commands that create, modify, rename and drop collections, views and indexes.

use bson::doc;

use super::command::Command;
use crate::mongo::error::{INDEX_NOT_FOUND, NAMESPACE_EXISTS, NAMESPACE_NOT_FOUND};
use crate::oplog::namespace::TargetNamespace;
use crate::oplog::raw_doc::RawDoc;

/// Creates a collection, a time series or a view without secondary indexes. `create` comes first.
pub(crate) fn create_without_indexes(name: &TargetNamespace, options: &RawDoc) -> Vec<Command> {
    let (mut options, mut adjustments) = (options.clone(), Vec::new());
    // `create` rejects this combination, which only `convertToCapped` produces.
    if options.contains("clusteredIndex") && options.is_true("capped") {
        let convert =
            doc! { "convertToCapped": name.collection(), "size": options.get_bson("size") };
        adjustments.push(Command::new(name.database(), convert));
        options.remove("capped");
        options.remove("size");
    }
    if let Some(index) = get_default_index_name(&options) {
        adjustments.push(drop_index(&name.to_logical().to_buckets(), &index));
    }
    [vec![create_collection(name, &options)], adjustments].concat()
}

pub(crate) fn create_collection(name: &TargetNamespace, options: &RawDoc) -> Command {
    let body = RawDoc::from(doc! { "create": name.collection() }).concat(options);
    Command::new(name.database(), body).ignore_codes(&[NAMESPACE_EXISTS])
}

/// The index that MongoDB 6.3 and later add to a new time series. A source that has this index
/// logs it separately.
pub(crate) fn get_default_index_name(options: &RawDoc) -> Option<String> {
    let meta_field = options.get_str("timeseries.metaField")?;
    let time_field = options.get_str("timeseries.timeField")?;
    Some(format!("{meta_field}_1_{time_field}_1"))
}

/// Makes the server create `system.views`, which outlives the last view and counts in `dbHash`.
pub(crate) fn create_system_views(database: &str) -> [Command; 2] {
    let view = TargetNamespace::new(database, "tmp.oplog_spool.view");
    [
        create_collection(&view, &define_empty_view()),
        drop_collection(&view),
    ]
}

pub(crate) fn modify_collection(name: &TargetNamespace, change: impl Into<RawDoc>) -> Command {
    let head = RawDoc::from(doc! { "collMod": name.to_logical().collection() });
    Command::new(name.database(), head.concat(&change.into()))
}

/// Gives an existing view `definition`. A view's collation cannot change.
pub(crate) fn modify_view(name: &TargetNamespace, definition: &RawDoc) -> Command {
    let mut change = RawDoc::from(doc! { "pipeline": [] });
    change.extend(definition);
    change.remove("collation");
    modify_collection(name, change)
}

/// Points a view at no collection, since dropping a view on buckets also drops those buckets.
pub(crate) fn detach_view(name: &TargetNamespace) -> Command {
    modify_collection(name, define_empty_view()).ignore_codes(&[NAMESPACE_NOT_FOUND])
}

fn define_empty_view() -> RawDoc {
    doc! { "viewOn": "tmp.oplog_spool.nothing", "pipeline": [] }.into()
}

pub(crate) fn drop_collection(name: &TargetNamespace) -> Command {
    let command = Command::new(name.database(), doc! { "drop": name.collection() });
    command.ignore_codes(&[NAMESPACE_NOT_FOUND])
}

pub(crate) fn delete_all_documents(name: &TargetNamespace) -> Command {
    let body = doc! { "delete": name.collection(), "deletes": [{ "q": {}, "limit": 0 }] };
    Command::new(name.database(), body)
}

/// It is skipped if the database has user data by the time that it runs.
pub(crate) fn drop_database(database: &str) -> Command {
    Command::new(database, doc! { "dropDatabase": 1 })
}

/// It is idempotent until another collection takes the name `from`.
pub(crate) fn rename_collection(
    from: &TargetNamespace,
    to: &TargetNamespace,
    replaces: bool,
) -> Command {
    let body =
        doc! { "renameCollection": from.as_str(), "to": to.as_str(), "dropTarget": replaces };
    Command::new("admin", body).ignore_codes(&[NAMESPACE_NOT_FOUND])
}

pub(crate) fn create_indexes(name: &TargetNamespace, mut indexes: Vec<RawDoc>) -> Command {
    for index in &mut indexes {
        // A stored index omits the simple collation, and a new one would inherit its collection's.
        // An index of version 1 can have none.
        if !index.contains("collation") && index.get_number("v") != Some(1.0) {
            index.insert("collation", doc! { "locale": "simple" });
        }
    }
    // The default quorum is every voting member, so one that is down would block the build.
    let head = doc! { "createIndexes": name.collection(), "commitQuorum": "majority" };
    let mut body = RawDoc::from(head);
    body.insert_docs("indexes", &indexes);
    Command::new(name.database(), body)
}

pub(crate) fn drop_index(name: &TargetNamespace, index: &str) -> Command {
    let body = doc! { "dropIndexes": name.collection(), "index": index };
    Command::new(name.database(), body).ignore_codes(&[NAMESPACE_NOT_FOUND, INDEX_NOT_FOUND])
}
