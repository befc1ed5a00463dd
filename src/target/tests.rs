//! The stored state: that of release 0.2.0, and the checkpoint's transitions.

use std::fs;
use std::path::Path;

use bson::{Document, Uuid, doc};

use super::catalog::{Plan, TargetCatalog};
use super::checkpoint::{ApplyMode, Checkpoint};
use super::marks::{MarkSet, parse_stale_mark};
use super::state_collection::StateCollection;
use crate::catalog::command::Command;
use crate::oplog::raw_doc::RawDoc;
use crate::oplog::tests::entries::{to_entry_id, to_ts};

/// The documents of a frozen state collection whose `_id` is a string with `prefix`, or else binary.
fn read_sample(sample: &str, prefix: Option<&str>) -> Vec<Document> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/state-0.2.0");
    let bytes = fs::read(directory.join(sample).join("state.bson")).unwrap();
    let (mut remaining, mut documents) = (&bytes[..], Vec::new());
    while !remaining.is_empty() {
        documents.push(Document::from_reader(&mut remaining).unwrap());
    }
    documents.retain(|document| match (document.get_str("_id"), prefix) {
        (Ok(id), Some(prefix)) => id.starts_with(prefix),
        (id, prefix) => id.is_err() && prefix.is_none(),
    });
    assert!(!documents.is_empty(), "{sample} has no {prefix:?}");
    documents
}

/// Asserts that `written` has each field of `released` but `_id`, at any depth and with its type.
#[track_caller]
fn assert_keeps_fields(released: &Document, written: &Document) {
    for (key, value) in released.iter().filter(|(key, _)| *key != "_id") {
        match (value.as_document(), written.get_document(key)) {
            (Some(inner), Ok(written)) => assert_keeps_fields(inner, written),
            _ => assert_eq!(written.get(key), Some(value), "{key}"),
        }
    }
}

fn parse_statement(command: &Command) -> Document {
    let statement = command.body.get_docs("updates").unwrap().remove(0);
    Document::from_reader(statement.as_bytes()).unwrap()
}

#[test]
fn a_released_checkpoint_gives_its_mode_and_is_written_back_with_the_same_fields() {
    let (shared, managed) = (
        StateCollection::Shared,
        StateCollection::Managed("job".into()),
    );
    for (sample, collection, is_consistent) in [
        ("migrate-copy", &managed, false),
        ("migrate-index-build", &managed, false),
        ("migrate-pending-ddl", &managed, true),
        ("replay-pending-ddl", &shared, true),
        ("replay-over-dump", &shared, false),
    ] {
        let released = read_sample(sample, Some("position ")).remove(0);
        let checkpoint: Checkpoint =
            bson::deserialize_from_slice(&released.to_vec().unwrap()).unwrap();
        assert_eq!(
            checkpoint.get_mode(collection).is_consistent(),
            is_consistent,
            "{sample}"
        );
        let written = RawDoc::serialize_from(&checkpoint);
        assert_keeps_fields(
            &released,
            &Document::from_reader(written.as_bytes()).unwrap(),
        );
        if checkpoint.get_mode(collection) == ApplyMode::InitialSync {
            let mut current = Checkpoint::default();
            current.begin_initial_sync();
            assert_eq!(current.copy_ended, checkpoint.copy_ended);
        }
    }
}

#[test]
fn released_metadata_is_written_back_with_the_same_id_and_fields() {
    for sample in [
        "migrate-copy",
        "migrate-pending-ddl",
        "replay-pending-ddl",
        "replay-over-dump",
    ] {
        for released in read_sample(sample, Some("notes ")) {
            let (mut catalog, mut plan) = (TargetCatalog::default(), Plan::default());
            catalog.load_metadata(&[released.clone().into()]).unwrap();
            let (name, metadata) = catalog.list_metadata().remove(0);
            TargetCatalog::default().set_metadata(&name, metadata, &mut plan);
            let statement = parse_statement(&plan.state_changes[0]);
            assert_eq!(
                statement.get_document("q").unwrap(),
                &doc! { "_id": released.get("_id") }
            );
            assert_keeps_fields(&released, statement.get_document("u").unwrap());
        }
    }
}

#[test]
fn released_pending_commands_are_decoded_and_survive_a_round_trip() {
    for sample in [
        "migrate-pending-ddl",
        "migrate-arming",
        "replay-pending-ddl",
        "replay-arming",
    ] {
        let part = read_sample(sample, Some("pending ")).remove(0);
        let mut commands = Command::decode_all(part.get_binary_generic("bytes").unwrap()).unwrap();
        assert!(
            commands.iter().any(|it| it.body.contains("collMod")),
            "{sample}"
        );
        commands.push(
            commands[0]
                .clone()
                .require_uuid(Some(Uuid::new()))
                .ignore_codes(&[26]),
        );
        assert_eq!(
            Command::decode_all(Command::encode_all(&commands).as_bytes()),
            Some(commands)
        );
    }
}

#[test]
fn a_released_stale_mark_is_written_back_with_the_same_id() {
    for released in read_sample("migrate-stale", None) {
        let bytes = released.to_vec().unwrap();
        let (uuid, id) = parse_stale_mark(&bytes).unwrap();
        let commands = MarkSet::Stale(uuid).build_inserts(&StateCollection::Shared, &[id]);
        assert_eq!(
            parse_statement(&commands[0]).get_document("q").unwrap(),
            &released
        );
    }
}

#[test]
fn a_dump_end_applies_only_until_the_target_is_consistent() {
    let get_mode = |checkpoint: &Checkpoint| checkpoint.get_mode(&StateCollection::Shared);
    let mut checkpoint = Checkpoint::default();
    checkpoint.set_dump_end(to_ts(5));
    assert_eq!(get_mode(&checkpoint), ApplyMode::OverDump { end: to_ts(5) });
    checkpoint.position.applied = Some(to_entry_id(8));
    checkpoint.mark_consistent();
    checkpoint.set_dump_end(to_ts(5));
    assert_eq!(get_mode(&checkpoint), ApplyMode::Consistent);

    checkpoint.restart("no filter".into(), None);
    assert_eq!(get_mode(&checkpoint), ApplyMode::OverDump { end: to_ts(8) });
    assert_eq!(
        (checkpoint.position.applied, checkpoint.is_dump),
        (None, false)
    );
}

#[test]
fn merging_updates_keeps_the_order_of_all_statements() {
    let state = StateCollection::Shared;
    let list_statements = |commands: &[Command]| {
        let lists = commands
            .iter()
            .map(|it| it.body.get_docs("updates").or(it.body.get_docs("deletes")));
        Vec::from_iter(lists.flat_map(Option::unwrap))
    };
    for seed in 0..100 {
        let (mut rng, mut changes, mut delete_count) =
            (fastrand::Rng::with_seed(seed), Vec::new(), 0);
        for index in 0..rng.u8(..40) {
            if rng.u8(..5) == 0 {
                delete_count += 1;
                changes.push(state.build_delete(doc! { "_id": index.to_string() }));
            } else {
                changes.push(state.build_upsert(&index.to_string(), &RawDoc::default()));
            }
        }
        let merged = state.merge_updates(&changes);
        assert_eq!(
            list_statements(&merged),
            list_statements(&changes),
            "seed {seed}"
        );
        assert!(merged.len() <= 2 * delete_count + 1, "seed {seed}");
    }
}
