//! The checkpoint store.

use oplog_spool::bson::{Timestamp, doc};
use oplog_spool::persister::{
    Checkpoint, CheckpointStore, MongoCheckpoint, Oplog, PersisterOptions, Start,
};
use oplog_spool::{Error, OpTime};
use tempfile::tempdir;

use crate::process::TEST_TIMEOUT;
use crate::server::{Server, block_on, get_entry_timestamp};

fn connect_store(uri: &str, name: &str) -> MongoCheckpoint {
    MongoCheckpoint::connect(uri, "shop", "ckpt_default", name).unwrap()
}

fn build_checkpoint(time: u32) -> Checkpoint {
    let (ts, mut checkpoint) = (Timestamp { time, increment: 1 }, Checkpoint::default());
    checkpoint.ckpt = Some(OpTime { ts, term: Some(3) });
    checkpoint
}

#[test]
fn checkpoints_are_separate_by_name_and_work_inside_a_runtime() {
    let server = Server::start_standalone(&[]);
    block_on(async {
        let [mut a, mut b] = ["a", "$b"].map(|name| connect_store(&server.uri(), name));
        a.store(&build_checkpoint(1)).unwrap();
        assert_eq!(b.load().unwrap(), None);
        b.store(&build_checkpoint(2)).unwrap();
        a.store(&build_checkpoint(u32::MAX)).unwrap();
        assert_eq!(a.load().unwrap(), Some(build_checkpoint(u32::MAX)));
        assert_eq!(b.load().unwrap(), Some(build_checkpoint(2)));
    });
}

#[test]
fn mongoshake_checkpoint_is_read_and_updated_in_place() {
    let server = Server::start_replica_set(&[]);
    let collection = server.collection("ckpt_default");
    block_on(collection.insert_one(doc! { "name": "rs0", "ckpt": 7_i64 << 32, "version": 2 }))
        .unwrap();
    let mut store = connect_store(&server.uri(), "rs0");
    assert_eq!(store.load().unwrap().unwrap().ckpt.unwrap().ts.time, 7);
    store.store(&build_checkpoint(8)).unwrap();
    let updated = doc! { "name": "rs0", "ckpt": 8_i64 << 32 | 1, "version": 2 };
    assert_eq!(block_on(collection.count_documents(updated)).unwrap(), 1);
}

#[test]
fn stale_writer_cannot_overwrite_a_newer_checkpoint() {
    let server = Server::start_standalone(&[]);
    let [mut earlier, mut later] = [(); 2].map(|()| connect_store(&server.uri(), "rs0"));
    earlier.store(&build_checkpoint(1)).unwrap();
    later.store(&build_checkpoint(3)).unwrap();
    assert!(earlier.store(&build_checkpoint(2)).is_err());
    assert_eq!(later.load().unwrap(), Some(build_checkpoint(3)));
}

#[test]
fn store_and_load_fail_without_a_majority() {
    let (primary, mut secondary) = Server::start_pair();
    connect_store(&primary.uri(), "rs0")
        .store(&build_checkpoint(1))
        .unwrap();
    let mut store = connect_store(&format!("{}&wTimeoutMS=500", primary.uri()), "rs0");
    assert_eq!(store.load().unwrap(), Some(build_checkpoint(1)));
    secondary.kill();
    let cause = store.store(&build_checkpoint(2)).unwrap_err();
    assert!(Error::Checkpoint { cause }.is_retryable());
    assert!(store.load().is_err());
    secondary.start();
    let loaded = connect_store(&primary.uri(), "rs0").load().unwrap();
    assert_eq!(loaded, Some(build_checkpoint(2)));
}

#[test]
fn persister_resumes_after_the_acknowledged_entry() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let mut start = Start::At(server.insert_marker("start"));
    let mut delivered = Vec::new();
    for _ in 0..3 {
        let store = connect_store(&server.uri(), "rs0");
        let persister = PersisterOptions::new()
            .open_with_store(&dir, "rs0", store)
            .unwrap();
        start = persister.resume().unwrap().map_or(start, Start::After);
        let newest = server.insert_marker("more");
        let mut source = Oplog::connect(&server.uri()).unwrap().tail(start.clone());
        persister.start_disk_apply().unwrap();
        while delivered
            .last()
            .is_none_or(|last: &Vec<u8>| get_entry_timestamp(last) < newest)
        {
            let batch = source.next_batch(TEST_TIMEOUT).unwrap();
            persister.inject_batch(&batch.entries()).unwrap();
            let entries = persister.pull(usize::MAX, Default::default()).unwrap();
            delivered.extend(entries.iter().map(<[u8]>::to_vec));
        }
        persister
            .acknowledge(get_entry_timestamp(delivered.last().unwrap()))
            .unwrap();
    }
    server.assert_matches_oplog(&delivered);
}

#[test]
fn takeover_is_permanent_between_concurrent_persisters() {
    let (server, dirs) = (
        Server::start_standalone(&[]),
        [(); 2].map(|()| tempdir().unwrap()),
    );
    let [mut winner, mut loser] = [(); 2].map(|()| connect_store(&server.uri(), "rs0"));
    assert_eq!(
        (winner.load().unwrap(), loser.load().unwrap()),
        (None, None)
    );
    winner.store(&build_checkpoint(1)).unwrap();
    for _ in 0..3 {
        let cause = loser.store(&build_checkpoint(2)).unwrap_err();
        assert!(
            matches!(cause.downcast_ref(), Some(Error::TakenOver { .. })),
            "{cause}"
        );
    }

    let [earlier, later] = dirs.each_ref().map(|dir| {
        let store = connect_store(&server.uri(), "rs1");
        let options = PersisterOptions::new().store_disk(false);
        options.open_with_store(dir, "rs1", store).unwrap()
    });
    later.start_disk_apply().unwrap();
    assert!(!earlier.start_disk_apply().unwrap_err().is_retryable());
}

#[test]
fn mongoshake_version_field_is_set_only_if_absent() {
    let server = Server::start_standalone(&[]);
    let collection = server.collection("ckpt_default");
    let existing = [
        doc! { "name": "unversioned", "ckpt": 7_i64 << 32 | 1, "term": 3_i64 },
        doc! { "name": "versioned", "ckpt": 7_i64 << 32 | 1, "version": 1 },
    ];
    block_on(collection.insert_many(existing)).unwrap();
    let loaded = connect_store(&server.uri(), "unversioned").load().unwrap();
    assert_eq!(loaded.unwrap().ckpt, build_checkpoint(7).ckpt);
    for (name, version) in [("new", 2), ("unversioned", 2), ("versioned", 1)] {
        connect_store(&server.uri(), name)
            .store(&build_checkpoint(8))
            .unwrap();
        let stored = block_on(collection.find_one(doc! { "name": name })).unwrap();
        assert_eq!(
            stored.unwrap().get_i32("version").unwrap(),
            version,
            "{name}"
        );
    }
}

#[test]
fn ckpt_advanced_by_mongoshake_is_not_a_rollback() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    // No entry of this server has the term 3.
    let mut checkpoint = build_checkpoint(1);
    checkpoint.applied = build_checkpoint(u32::MAX).ckpt.map(|time| time.ts);
    connect_store(&server.uri(), "rs0")
        .store(&checkpoint)
        .unwrap();
    let ts = server.insert_marker("applied by MongoShake");
    let moved = doc! { "$set": { "ckpt": i64::from(ts.time) << 32 | i64::from(ts.increment) } };
    block_on(server.collection("ckpt_default").update_one(doc! {}, moved)).unwrap();

    let persister = PersisterOptions::new()
        .store_disk(false)
        .open_with_store(&dir, "rs0", connect_store(&server.uri(), "rs0"))
        .unwrap();
    let last = persister.resume().unwrap().unwrap();
    assert_eq!(last, OpTime { ts, term: None });
    let mut source = Oplog::connect(&server.uri())
        .unwrap()
        .tail(Start::After(last));
    let batch = source.next_batch(TEST_TIMEOUT).unwrap();
    persister.inject_batch(&batch.entries()).unwrap();
    let entries = persister.pull(usize::MAX, Default::default()).unwrap();
    assert!(!entries.is_empty() && entries.iter().eq(batch.entries()));
}

#[test]
fn ckpt_before_the_start_of_the_spool_is_rejected() {
    let (server, dir) = (Server::start_standalone(&[]), tempdir().unwrap());
    let open = || {
        PersisterOptions::new().open_with_store(&dir, "rs0", connect_store(&server.uri(), "rs0"))
    };
    let persister = open().unwrap();
    for time in 1..5 {
        let entry = doc! { "op": "n", "ts": Timestamp { time, increment: 1 } };
        persister.inject(&entry.to_vec().unwrap()).unwrap();
    }
    persister.start_disk_apply().unwrap();
    let entries = persister.pull(3, TEST_TIMEOUT).unwrap();
    persister.acknowledge(entries.ack_ts().unwrap()).unwrap();
    persister.close().unwrap();
    let moved = doc! { "$set": { "ckpt": 1_i64 << 32 | 1 } };
    block_on(server.collection("ckpt_default").update_one(doc! {}, moved)).unwrap();
    assert!(matches!(open(), Err(Error::CannotResume { .. })));
}
