//! `repair`, and the holes that it leaves.

use std::fs;

use oplog_spool::ingest::{Ingest, IngestOptions};
use oplog_spool::{Error, Options};

use crate::common::*;

fn repaired() -> Scratch {
    let scratch = Scratch::damaged();
    scratch.run("repair --apply").exits(0);
    scratch
}

#[test]
fn without_apply_it_only_shows_the_loss() {
    Scratch::damaged()
        .look("repair")
        .exits(0)
        .prints("record 15 lost")
        .says("--apply");
}

#[test]
fn a_sound_spool_is_left_alone() {
    for scratch in [Scratch::closed(30), repaired()] {
        scratch
            .look("repair --apply")
            .exits(0)
            .says("nothing to repair");
    }
}

#[test]
fn an_open_spool_is_refused() {
    let (scratch, _spool) = Scratch::spool(&manual_sync(), 3);
    scratch.run("repair --apply").exits(1).says("locked");
}

#[test]
fn the_damaged_original_is_kept() {
    let scratch = Scratch::damaged();
    let original = fs::read(&scratch.segments()[1]).unwrap();
    scratch
        .run("repair --apply")
        .exits(0)
        .prints(".seg.damaged-1");
    let kept = scratch.segments()[1].with_extension("seg.damaged-1");
    assert!(fs::read(kept).unwrap() == original);
}

#[test]
fn a_hole_stays_on_record() {
    repaired()
        .run("verify")
        .quiet()
        .prints("hole: record 15")
        .prints("sound");
}

#[test]
fn output_stops_at_a_hole_unless_told_to_skip_it() {
    let (scratch, intact) = (repaired(), (1..15).chain(16..31));
    scratch
        .run("export")
        .exits(1)
        .says("--skip-holes")
        .exports(1..15);
    assert_eq!(scratch.run("dump").exits(1).dumped().len(), 14);
    scratch
        .run("export --skip-holes")
        .exits(0)
        .says("record 15")
        .exports(intact.clone());
    assert!(intact.eq(scratch.run("dump --skip-holes").exits(0).dumped()));
}

#[test]
fn the_library_stops_at_a_hole_until_it_is_advanced_past() {
    let scratch = repaired();
    scratch.run("advance --through-seq 14").exits(0);
    let read = scratch.open(&Options::new()).read_batch(10);
    assert_matches!(read, Err(Error::Gap { seqs, .. }) if *seqs == (15..16));
    scratch.run("advance --through-seq 15").exits(0);
    assert_holds(&scratch.open(&Options::new()), 16..31);
}

#[test]
fn batches_that_are_saved_in_part_are_named() {
    let scratch = Scratch::holding(&records(1..8));
    flip_bit(&scratch.segments()[0], frame_offset(3) + 50);
    let run = scratch.run("repair --apply").exits(0);
    run.prints("partial batch: only records 1 to 3")
        .prints("partial batch: only records 5 to 7");
}

#[test]
fn a_lost_meta_or_cursor_is_rebuilt() {
    for name in ["meta", "cursor"] {
        let scratch = Scratch::closed(30);
        scratch.run("advance --through-seq 12").exits(0);
        fs::remove_file(scratch.dir.join(name)).unwrap();
        scratch
            .run("repair --apply")
            .exits(0)
            .says("no record lost");
        assert_holds(&scratch.open(&Options::new()), 13..31);
    }
}

/// A closed ingest directory with an event in each of its two shards, and its instance ID.
fn ingest_directory() -> (Scratch, String) {
    let scratch = Scratch::new();
    let ingest = IngestOptions::new().shards(2).open(&scratch.dir).unwrap();
    for tenant in ["a", "b"] {
        ingest.submit(tenant, b"").unwrap().wait().unwrap();
    }
    let instance = ingest.instance().to_string();
    (scratch, instance)
}

/// The instance ID, and how many events each shard has for the sink.
fn reopened(scratch: &Scratch) -> (String, Vec<u64>) {
    let ingest = Ingest::open(&scratch.dir).unwrap();
    let depths = ingest
        .stats()
        .into_iter()
        .map(|shard| shard.undelivered_events);
    (ingest.instance().to_string(), depths.collect())
}

#[test]
fn any_damaged_byte_of_the_ingest_file_is_corrected_from_that_file_alone() {
    let (scratch, _) = ingest_directory();
    for state in ["state-000", "state-001"] {
        fs::remove_file(scratch.dir.join(state)).unwrap();
    }
    let file = scratch.dir.join("ingest");
    let original = fs::read(&file).unwrap();
    for offset in 0..original.len() {
        edit(&file, |bytes| bytes[offset] ^= 0x5A);
        scratch.run("verify").exits(1).says("oplog-spool repair");
        scratch
            .run("repair")
            .exits(0)
            .prints("damage")
            .says("--apply");
        assert!(fs::read(&file).unwrap() != original);
        scratch.run("repair --apply").exits(0);
        assert!(fs::read(&file).unwrap() == original, "byte {offset}");
    }
}

#[test]
fn a_lost_ingest_file_is_rebuilt_with_its_instance_id() {
    let (scratch, instance) = ingest_directory();
    fs::remove_file(scratch.dir.join("ingest")).unwrap();
    scratch.run("verify").exits(1).says("missing");
    scratch.run("repair --apply").exits(0).says(&instance);
    scratch.run("verify").quiet();
    assert_eq!(reopened(&scratch), (instance, vec![1, 1]));
}

#[test]
fn a_damaged_state_file_costs_the_instance_id_and_no_event() {
    let (scratch, instance) = ingest_directory();
    edit(&scratch.dir.join("state-001"), |bytes| bytes.fill(0));
    assert_matches!(Ingest::open(&scratch.dir), Err(Error::Corrupt { .. }));
    scratch.run("verify").exits(1).says("state-001");
    scratch.run("repair --apply").exits(0).prints("new keys");
    let (renewed, depths) = reopened(&scratch);
    assert!(renewed != instance && depths == [1, 1]);
}

#[test]
fn a_missing_shard_is_replaced_only_on_request() {
    let (scratch, instance) = ingest_directory();
    fs::remove_dir_all(scratch.dir.join("shard-000")).unwrap();
    scratch
        .run("repair")
        .exits(0)
        .prints("missing")
        .says("--new-instance");
    scratch
        .run("repair --apply")
        .exits(1)
        .says("--new-instance");
    scratch.run("repair --apply --new-instance").exits(0);
    let (renewed, depths) = reopened(&scratch);
    assert!(renewed != instance && depths == [0, 1]);
}

#[test]
fn an_ingest_directorys_shards_are_repaired_with_it() {
    let (scratch, _) = ingest_directory();
    fs::remove_file(scratch.dir.join("shard-001/cursor")).unwrap();
    scratch
        .run("repair --apply")
        .exits(0)
        .says("no record lost");
    assert_eq!(reopened(&scratch).1, [1, 1]);
}

#[test]
fn a_spool_has_no_instance_id_to_renew() {
    let scratch = Scratch::closed(3);
    scratch
        .look("repair --apply --new-instance")
        .exits(1)
        .says("ingest directory");
}
