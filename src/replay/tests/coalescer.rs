//! The coalescer and the write planner, against a collection in memory.

use std::collections::BTreeMap;

use bson::{Bson, Document, doc};
use fastrand::Rng;

use super::fake_target::{FakeTarget, build_events, parse_name, to_document};
use crate::oplog::document_id::DocumentId;
use crate::oplog::tests::entries::*;
use crate::replay::coalescer::{Conflict, DocumentState, coalesce_run};
use crate::replay::modifiers::convert_to_modifiers;
use crate::replay::write_planner::{WriteMethod, WritePlanner};
use crate::target::catalog::TargetCatalog;
use crate::target::checkpoint::ApplyMode;

type Documents = BTreeMap<i32, Document>;

fn build_diff(diff: Document) -> Document {
    doc! { "$v": 2, "diff": diff }
}

/// Makes one random write to `source`, and returns its entry.
fn write_randomly(source: &mut Documents, rng: &mut Rng) -> Document {
    let (id, value, key) = (rng.i32(0..6), rng.i32(..), ["x", "y"][rng.usize(..2)]);
    let Some(document) = source.get_mut(&id) else {
        source.insert(id, doc! { "_id": id, key: value });
        return build_insert("a.b", source[&id].clone());
    };
    match rng.u8(..6) {
        0 => {
            source.remove(&id);
            build_delete("a.b", id)
        }
        1 => {
            *document = doc! { "_id": id, key: value };
            build_update("a.b", id, document.clone())
        }
        2 if document.remove(key).is_some() => {
            build_update("a.b", id, build_diff(doc! { "d": { key: false } }))
        }
        _ => {
            let section = if document.insert(key, value).is_some() {
                "u"
            } else {
                "i"
            };
            build_update("a.b", id, build_diff(doc! { section: { key: value } }))
        }
    }
}

/// Runs a write command as a server would, and returns how many documents it matched.
fn run_write_command(target: &mut Documents, command: &Document) -> usize {
    let list = |key| {
        command
            .get_array(key)
            .into_iter()
            .flatten()
            .filter_map(Bson::as_document)
    };
    let mut count = 0;
    for statement in list("deletes") {
        let ids = match statement.get_document("q").unwrap().get("_id").unwrap() {
            Bson::Document(operator) => operator.get_array("$in").unwrap().clone(),
            id => vec![id.clone()],
        };
        count += ids
            .iter()
            .filter_map(|id| target.remove(&id.as_i32().unwrap()))
            .count();
    }
    for statement in list("updates") {
        let id = statement.get_document("q").unwrap().get_i32("_id").unwrap();
        let (document, update) = (
            target.get_mut(&id).unwrap(),
            statement.get_document("u").unwrap(),
        );
        if update.contains_key("_id") {
            *document = update.clone();
        }
        document.extend(update.get_document("$set").cloned().unwrap_or_default());
        for key in update
            .get_document("$unset")
            .into_iter()
            .flat_map(Document::keys)
        {
            document.remove(key);
        }
        count += 1;
    }
    for document in list("documents") {
        let duplicate = target.insert(document.get_i32("_id").unwrap(), document.clone());
        assert_eq!(duplicate, None);
        count += 1;
    }
    count
}

/// Applies `entries` as one run, as the applier does.
fn apply_entries(target: &mut Documents, entries: &[Document], mode: ApplyMode, rng: &mut Rng) {
    let (mut server, mut catalog, name) = (
        FakeTarget::default(),
        TargetCatalog::default(),
        parse_name("a.b"),
    );
    server.add_collection(
        "a.b",
        doc! {},
        &vec![doc! { "name": "x_1" }; rng.usize(..2)],
    );
    catalog.find_collection(&mut server, &name).unwrap();
    let method = [WriteMethod::Fastest, WriteMethod::DeleteAndInsert][rng.usize(..2)];
    let (planner, events) = (
        WritePlanner::new(&name, &catalog, mode, method),
        build_events(entries.to_vec()),
    );

    let [mut changes] = coalesce_run(&events, mode).unwrap().try_into().unwrap();
    assert!(
        changes.documents.len() <= 6,
        "each document is written once"
    );
    if planner.may_update {
        changes.convert_single_updates();
    }
    for stored in target.values().map(|document| document.to_vec().unwrap()) {
        changes
            .resolve_document(DocumentId::find(&stored).unwrap(), &stored)
            .unwrap();
    }
    for write in planner.plan_writes(&changes) {
        let count = run_write_command(target, &to_document(&write.command.body));
        assert_eq!(count, write.expected_count.unwrap_or(count));
    }
}

/// `Document`'s equality ignores the order of fields.
fn encode_documents(documents: &Documents) -> Vec<Vec<u8>> {
    documents.values().map(|it| it.to_vec().unwrap()).collect()
}

#[test]
fn a_coalesced_run_gives_the_sources_bytes() {
    for seed in 0..SEED_COUNT {
        let (mut rng, mut source, mut target) =
            (Rng::with_seed(seed), Documents::new(), Documents::new());
        for _ in 0..8 {
            let entries =
                Vec::from_iter((0..rng.u8(1..20)).map(|_| write_randomly(&mut source, &mut rng)));
            apply_entries(&mut target, &entries, ApplyMode::Consistent, &mut rng);
            assert_eq!(
                encode_documents(&target),
                encode_documents(&source),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn runs_over_a_copy_that_is_ahead_converge_to_the_sources_bytes() {
    for seed in 0..SEED_COUNT {
        let (mut rng, mut source, mut copy) =
            (Rng::with_seed(seed), Documents::new(), Documents::new());
        (0..20).for_each(|_| _ = write_randomly(&mut source, &mut rng));
        let mut entries = Vec::new();
        for id in 0..6 {
            entries.extend((0..rng.u8(1..8)).map(|_| write_randomly(&mut source, &mut rng)));
            copy.extend(source.get(&id).map(|document| (id, document.clone())));
        }
        let mode = [
            ApplyMode::InitialSync,
            ApplyMode::OverDump { end: to_ts(99) },
        ][rng.usize(..2)];
        for run in entries.chunks(rng.usize(1..20)) {
            apply_entries(&mut copy, run, mode, &mut rng);
        }
        assert_eq!(
            encode_documents(&copy),
            encode_documents(&source),
            "seed {seed}"
        );
    }
}

#[test]
fn contradictory_writes_fail_only_on_a_consistent_target() {
    let insert = build_insert("a.b", doc! { "_id": 1 });
    for entries in [
        [insert.clone(), insert],
        [build_delete("a.b", 1), build_delete("a.b", 1)],
    ] {
        let events = build_events(entries);
        assert!(matches!(
            coalesce_run(&events, ApplyMode::Consistent),
            Err(Conflict::Contradiction(_))
        ));
        assert!(coalesce_run(&events, ApplyMode::OverDump { end: to_ts(9) }).is_ok());
    }
}

#[test]
fn a_document_that_cannot_be_written_exactly_is_copied_again_if_the_mode_allows() {
    let events = build_events([build_insert("a.b", doc! { "x": 1, "_id": 1 })]);
    assert!(matches!(
        coalesce_run(&events, ApplyMode::Replication),
        Err(Conflict::Undetermined(_))
    ));
    let changes = coalesce_run(&events, ApplyMode::InitialSync)
        .unwrap()
        .remove(0);
    assert_eq!(changes.stale_ids, Some(vec![events[0].find_id().unwrap()]));
    assert!(matches!(changes.documents[0].state, DocumentState::Deleted));

    let updates = [
        doc! { "$set": { "x": 1 } },
        build_diff(doc! { "u": { "x": 1 } }),
    ];
    let events = build_events(
        (1..)
            .zip(updates)
            .map(|(id, update)| build_update("a.b", id, update)),
    );
    let mut changes = coalesce_run(&events, ApplyMode::InitialSync)
        .unwrap()
        .remove(0);
    changes.mark_inexact_updates();
    assert_eq!(changes.stale_ids, Some(vec![events[0].find_id().unwrap()]));
}

#[test]
fn an_update_in_apply_ops_is_an_upsert() {
    let update = build_update("a.b", 1, build_diff(doc! { "i": { "x": 2 } }));
    let events = build_events([build_command("admin", doc! { "applyOps": [update] })]);
    let mut changes = coalesce_run(&events, ApplyMode::Consistent)
        .unwrap()
        .remove(0);
    changes.resolve_upserts().unwrap();
    let expected = doc! { "_id": 1, "x": 2 }.to_vec().unwrap();
    assert!(matches!(&changes.documents[0].state, DocumentState::Known(it) if **it == expected));
}

#[test]
fn a_diff_becomes_modifiers_only_if_it_changes_existing_fields_that_a_path_can_name() {
    for (diff, expected) in [
        (
            doc! { "u": { "x": 1 }, "d": { "y": false } },
            Some(doc! { "$set": { "x": 1 }, "$unset": { "y": false } }),
        ),
        (
            doc! { "sx": { "a": true, "u2": 5 } },
            Some(doc! { "$set": { "x.2": 5 } }),
        ),
        (doc! { "i": { "x": 1 } }, None),
        (doc! { "u": { "x.y": 1 } }, None),
        (doc! { "sx": { "a": true, "l": 1 } }, None),
        (doc! {}, None),
    ] {
        let modifiers = convert_to_modifiers(&build_diff(diff).to_vec().unwrap());
        assert_eq!(modifiers, expected.map(|it| it.to_vec().unwrap()));
    }
}
