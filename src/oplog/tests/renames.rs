//! Renaming namespaces, and the references in views.

use bson::{Document, doc};
use fastrand::Rng;

use super::entries::*;
use crate::oplog::mapping::NamespaceMapper;
use crate::oplog::namespace::SourceNamespace;
use crate::oplog::raw_doc::RawDoc;
use crate::oplog::{NamespaceFilter, NamespaceRenames};

const DATABASES: [&str; 3] = ["a", "b", "c"];
const COLLECTIONS: [&str; 3] = ["x", "y", "x.y"];

fn build_mapper(included: &[&str], rules: &[(&str, &str)]) -> NamespaceMapper {
    let add_rule = |renames: NamespaceRenames, &(from, to)| renames.rename(from, to).unwrap();
    NamespaceMapper {
        filter: included
            .iter()
            .copied()
            .fold(NamespaceFilter::new(), NamespaceFilter::include),
        renames: rules.iter().fold(NamespaceRenames::new(), add_rule),
    }
}

fn generate_name(rng: &mut Rng, is_database: bool) -> String {
    let (database, collection) = (DATABASES[rng.usize(..3)], COLLECTIONS[rng.usize(..3)]);
    if is_database {
        database.into()
    } else {
        format!("{database}.{collection}")
    }
}

fn generate_mapper(rng: &mut Rng) -> (NamespaceMapper, Vec<(String, String)>) {
    let (mut mapper, mut rules) = (NamespaceMapper::default(), Vec::new());
    for _ in 0..rng.u8(..7) {
        let is_database = rng.bool();
        let (name, other) = (
            generate_name(rng, is_database),
            generate_name(rng, is_database),
        );
        match (rng.u8(..5), mapper.renames.clone().rename(&name, &other)) {
            (0 | 1, _) => mapper.filter = mapper.filter.include(name),
            (2, _) => mapper.filter = mapper.filter.exclude(name),
            (_, Ok(renames)) => {
                mapper.renames = renames;
                rules.push((name, other));
            }
            (_, Err(_)) => {}
        }
    }
    (mapper, rules)
}

#[test]
fn each_target_name_has_one_source_which_the_inverse_finds() {
    let (mut isolated_count, mut collision_count) = (0, 0);
    for seed in 0..20 * SEED_COUNT {
        let (mapper, rules) = generate_mapper(&mut Rng::with_seed(seed));
        if mapper.find_unselected_rule().is_some() {
            continue;
        }
        let (inverse, mut targets) = (mapper.to_inverse(), Vec::new());
        let find_rule = |name: &str| Some(&rules.iter().find(|it| it.0 == name)?.1);
        for (database, collection) in DATABASES
            .into_iter()
            .flat_map(|it| COLLECTIONS.map(|c| (it, c)))
        {
            let source = SourceNamespace::new(database, collection);
            let in_renamed_database = find_rule(database).map(|it| format!("{it}.{collection}"));
            let expected = find_rule(source.as_str()).cloned().or(in_renamed_database);
            let Some(target) = mapper.map_namespace(&source) else {
                collision_count += usize::from(mapper.filter.selects(&source));
                assert!(
                    find_rule(source.as_str()).is_none() || !mapper.filter.selects(&source),
                    "seed {seed}"
                );
                continue;
            };
            assert_eq!(
                target.as_str(),
                expected.as_deref().unwrap_or(source.as_str()),
                "seed {seed}"
            );
            assert_eq!(
                mapper.map_namespace(&source.to_buckets()),
                Some(target.to_buckets()),
                "seed {seed}"
            );
            assert!(!targets.contains(&target), "seed {seed}");
            assert!(
                mapper
                    .list_target_databases(database)
                    .contains(target.database()),
                "seed {seed}"
            );
            let back = inverse.map_namespace(&target.as_str().into());
            assert_eq!(
                back.map(|it| it.as_str().to_owned()),
                Some(source.as_str().into()),
                "seed {seed}"
            );
            assert_eq!(mapper.unmap_namespace(&target), Some(source), "seed {seed}");
            if mapper.is_isolated() {
                isolated_count += 1;
                let placeholder = target.with_collection("tmp");
                assert!(
                    !mapper.filter.selects(&target) && !mapper.filter.selects(&placeholder),
                    "seed {seed}"
                );
            }
            targets.push(target);
        }
    }
    assert!(isolated_count > 0 && collision_count > 0);
}

#[test]
fn invalid_and_conflicting_rules_are_rejected() {
    let long = "d".repeat(64);
    for (from, to, reason) in [
        ("c", "b", r#""a" already gets that name"#),
        ("a", "c", r#"already renamed to "b""#),
        ("c", "d.x", "two databases"),
        ("c.", "d.x", "empty part"),
        ("c", "d e", "a space"),
        ("c.*", "d.*", "wildcard"),
        ("c", &long, "more than 63 bytes"),
        ("c", "admin", "is internal"),
        ("c.x", "c.system.js", "is internal"),
        ("c.system.buckets.x", "c.y", "its time series"),
    ] {
        let error = build_mapper(&[], &[("a", "b")])
            .renames
            .rename(from, to)
            .unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
}

fn map_view(rules: &[(&str, &str)], definition: Document) -> Result<RawDoc, String> {
    build_mapper(&[], rules).map_options(&"a.v".into(), &definition.into())
}

#[test]
fn a_view_follows_each_reference_and_keeps_its_literals() {
    let define = |name: &str| {
        let inner = [doc! { "$unionWith": name }];
        doc! { "viewOn": name, "pipeline": [
            { "$lookup": { "from": name, "as": "x", "let": { "from": "x" }, "pipeline": &inner[..] } },
            { "$graphLookup": { "from": name, "as": "x" } },
            { "$unionWith": { "coll": name, "pipeline": &inner[..] } },
            { "$facet": { "from": &inner[..] } },
            { "$rankFusion": { "input": { "pipelines": { "one": &inner[..] } } } },
            { "$lookup": { "from": format!("system.buckets.{name}") } },
            { "$lookup": { "from": "other" } },
            { "$set": { "from": "x", "viewOn": { "$literal": { "$unionWith": "x" } } } },
        ] }
    };
    assert_eq!(
        map_view(&[("a.x", "a.longer")], define("x")),
        Ok(define("longer").into())
    );
    assert_eq!(map_view(&[("a", "b")], define("x")), Ok(define("x").into()));
}

#[test]
fn a_view_that_cannot_follow_is_rejected() {
    let error = map_view(&[("a.x", "b.x")], doc! { "viewOn": "x" }).unwrap_err();
    assert!(
        error.contains(r#""a.v" could not read "b.x" in another database"#),
        "{error}"
    );
    let error = map_view(&[("a.x", "a.y")], doc! { "viewOn": "y" }).unwrap_err();
    assert!(error.contains("would both be"), "{error}");
    let mut nested = doc! { "viewOn": "x" };
    for _ in 0..70 {
        nested = doc! { "viewOn": "x", "pipeline": [{ "$lookup": nested }] };
    }
    assert!(
        map_view(&[("a", "b")], nested)
            .unwrap_err()
            .contains("nests deeper")
    );
}

#[test]
fn an_entry_on_a_collision_fails_and_a_rename_maps_both_names() {
    let mapper = build_mapper(&[], &[("a", "b"), ("a.x", "c.y")]);
    let map_entry = |entry| mapper.map_event(decode_entry(entry, 5).unwrap().remove(0), None);
    let error = map_entry(build_delete("b.z", 1)).unwrap_err();
    assert!(
        error.contains(r#""b.z" and "a.z" would both be "b.z""#),
        "{error}"
    );
    let rename = build_command("a", doc! { "renameCollection": "a.z", "to": "a.x" });
    let event = map_entry(rename).unwrap().unwrap();
    assert_eq!(
        (event.namespace, event.new_namespace),
        ("b.z".into(), Some("c.y".into()))
    );
}
