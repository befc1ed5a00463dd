//! The namespace mapper.

use bson::{Document, Uuid, doc};
use fastrand::Rng;

use super::entries::*;
use crate::oplog::NamespaceFilter;
use crate::oplog::mapping::{NamespaceMapper, Route, UuidMap};
use crate::oplog::namespace::{SourceNamespace, TargetNamespace};

/// The target's namespace for the only event of `entry`.
fn map_entry(
    filter: NamespaceFilter,
    routes: Option<&UuidMap>,
    entry: Document,
) -> Result<Option<String>, String> {
    let event = decode_entry(entry, 5).unwrap().remove(0);
    let mapped = NamespaceMapper {
        filter,
        ..NamespaceMapper::default()
    }
    .map_event(event, routes)?;
    Ok(mapped.map(|event| event.namespace.as_str().into()))
}

#[test]
fn a_collection_is_mapped_exactly_if_it_is_included_and_not_excluded() {
    let databases = ["a", "ab", "admin", "oplog_spool", "__mdb_internal_x"];
    let collections = ["c", "c.d", "e", "system.buckets.c"];
    for seed in 0..SEED_COUNT {
        let mut rng = Rng::with_seed(seed);
        let names = ["a", "ab", "admin", "a.c", "a.c.d", "ab.e"];
        let mut choose_names = || Vec::from_iter(names.into_iter().filter(|_| rng.u8(..4) == 0));
        let (included, excluded) = (choose_names(), choose_names());
        let filter = included
            .iter()
            .fold(NamespaceFilter::new(), |it, name| it.include(*name));
        let filter = excluded.iter().fold(filter, |it, name| it.exclude(*name));
        let mapper = NamespaceMapper {
            filter: filter.clone(),
            ..NamespaceMapper::default()
        };
        for (database, collection) in databases
            .into_iter()
            .flat_map(|it| collections.map(|c| (it, c)))
        {
            let name = format!("{database}.{collection}");
            let aliases = [
                database.into(),
                name.clone(),
                name.replace("system.buckets.", ""),
            ];
            let is_named = |names: &[&str]| aliases.iter().any(|it| names.contains(&it.as_str()));
            let is_expected = ["a", "ab"].contains(&database)
                && (included.is_empty() || is_named(&included))
                && !is_named(&excluded);

            let mapped = map_entry(filter.clone(), None, build_delete(&name, 1));
            assert_eq!(mapped, Ok(is_expected.then(|| name.clone())), "seed {seed}");
            let source = SourceNamespace::new(database, collection);
            let unmapped = mapper
                .map_namespace(&source)
                .and_then(|it| mapper.unmap_namespace(&it));
            assert_eq!(unmapped, is_expected.then_some(source), "seed {seed}");
        }
    }
}

#[test]
fn a_view_is_selected_by_its_own_name_and_a_database_by_any_collection() {
    let filter = || NamespaceFilter::new().include("a.v");
    let define_view = |name| build_insert("a.system.views", doc! { "_id": name, "viewOn": "c" });
    assert_eq!(
        map_entry(filter(), None, define_view("a.v")),
        Ok(Some("a.v".into()))
    );
    assert_eq!(map_entry(filter(), None, define_view("a.w")), Ok(None));
    let drop_database = |name| build_command(name, doc! { "dropDatabase": 1 });
    assert_eq!(
        map_entry(filter(), None, drop_database("a")),
        Ok(Some("a".into()))
    );
    assert_eq!(map_entry(filter(), None, drop_database("b")), Ok(None));
}

#[test]
fn a_rename_with_one_replicated_side_is_rejected() {
    let rename = |to| build_command("a", doc! { "renameCollection": "a.b", "to": to });
    let only_a = || NamespaceFilter::new().include("a");
    assert_eq!(
        map_entry(only_a(), None, rename("a.c")),
        Ok(Some("a.b".into()))
    );
    assert!(
        map_entry(only_a(), None, rename("x.c"))
            .unwrap_err()
            .contains("is renamed to")
    );
    assert!(
        map_entry(NamespaceFilter::new(), None, rename("admin.c"))
            .unwrap_err()
            .contains("internal database")
    );
}

#[test]
fn a_write_needs_an_id_only_if_it_is_replicated() {
    let insert = |name| {
        map_entry(
            NamespaceFilter::new(),
            None,
            build_insert(name, doc! { "x": 1 }),
        )
    };
    assert!(insert("a.b").unwrap_err().contains("has no _id"));
    assert_eq!(insert("config.b"), Ok(None));
}

#[test]
fn routes_select_only_writes_since_the_creation_of_their_uuid() {
    let uuid = Uuid::from_bytes([7; 16]);
    let map_with_route = |created_seq, mut entry: Document, entry_uuid: Uuid| {
        let route = Route {
            may_repeat_ids: false,
            namespace: TargetNamespace::new("a", "renamed"),
            created_at: Some(to_ts(created_seq)),
        };
        entry.insert("ui", entry_uuid);
        map_entry(NamespaceFilter::new(), Some(&[(uuid, route)].into()), entry).unwrap()
    };
    assert_eq!(
        map_with_route(5, build_delete("a.b", 1), uuid),
        Some("a.renamed".into())
    );
    assert_eq!(map_with_route(6, build_delete("a.b", 1), uuid), None);
    assert_eq!(
        map_with_route(5, build_delete("a.b", 1), Uuid::from_bytes([8; 16])),
        None
    );
    assert_eq!(
        map_with_route(5, build_command("a", doc! { "drop": "b" }), uuid),
        None
    );
}
