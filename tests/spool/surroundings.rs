//! What the rest of the machine can do to an open spool: remove it, move it, fork it, run out of
//! descriptors, or change it as another user.

#![allow(unsafe_code, reason = "forking and setting limits")]

use std::error::Error as _;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown};
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;
use std::{io, iter, thread};

use oplog_spool::ingest::{Ingest, RejectReason};
use oplog_spool::persister::Persister;
use oplog_spool::{Durability, Error, Options, Spool, inspect};

use crate::common::*;

/// Runs `child` on `value` in a forked process, where it must not panic, and gives `value` back.
fn in_a_fork<T>(value: T, child: impl FnOnce(T)) -> T {
    // SAFETY: the child runs only `child`, and leaves through `_exit`.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| child(value)));
        // SAFETY: it ends the child without running the parent's destructors.
        unsafe { libc::_exit(i32::from(outcome.is_err())) };
    }
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    assert_eq!(unsafe { libc::waitpid(pid, &raw mut status, 0) }, pid);
    assert_eq!(status, 0, "the child failed");
    value
}

#[track_caller]
pub fn assert_displaced<T: std::fmt::Debug>(result: Result<T, Error>) {
    assert_matches!(result, Err(Error::SyncFailed { cause }) if matches!(**cause, Error::Displaced { .. }));
}

#[test]
fn nothing_is_confirmed_once_the_directory_is_removed() {
    for options in writers(manual_sync()) {
        let (scratch, spool) = Scratch::spool(&options, 10);
        fs::remove_dir_all(&scratch.dir).unwrap();
        assert_displaced(
            spool
                .put(&record(11))
                .and_then(|seq| spool.wait_synced(seq)),
        );
        assert_displaced(spool.sync());
        assert_displaced(spool.put(&record(12)));
        assert_displaced(spool.close());
    }
}

#[test]
fn a_new_segment_in_an_emptied_directory_confirms_nothing() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 0);
    for file in files(&scratch.dir) {
        fs::remove_file(file).unwrap();
    }
    put_each(&spool, 1..2);
    assert_displaced(spool.wait_synced(1));
}

#[test]
fn a_link_in_place_of_the_spare_is_replaced_and_not_followed() {
    let scratch = Scratch::closed(5);
    let (spare, outside) = (
        scratch.dir.join("meta.spare"),
        scratch.dir.with_file_name("outside"),
    );
    fs::write(&outside, [7; 10_000]).unwrap();
    fs::remove_file(&spare).unwrap();
    std::os::unix::fs::symlink(&outside, &spare).unwrap();
    scratch.open(&manual_sync()).close().unwrap();
    assert!(fs::read(&outside).unwrap() == [7; 10_000]);
    assert!(!spare.is_symlink());
}

#[test]
fn a_spare_that_a_copy_made_sparse_gets_its_space_again() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 0);
    spool.put(&sized_record(1, 100_000)).unwrap();
    spool.close().unwrap();
    let spare = scratch.dir.join("meta.spare");
    truncate(&spare, 0);
    truncate(&spare, 200_000);
    let _spool = scratch.open(&manual_sync());
    let reserves_space = cfg!(all(target_os = "linux", not(portable_disk)));
    assert!(spare.metadata().unwrap().blocks() * 512 >= 200_000 || !reserves_space);
}

#[test]
fn the_background_thread_notices_that_an_idle_spool_is_gone() {
    let options = Options::new().sync_interval(Duration::from_millis(5));
    let (scratch, spool) = Scratch::spool(&options, 10);
    spool.sync().unwrap();
    fs::remove_dir_all(&scratch.dir).unwrap();
    wait_until(|| spool.stats().sync_failed);
}

#[test]
fn a_moved_spool_touches_only_the_directory_that_it_locked() {
    let (scratch, old) = Scratch::spool(&small_segments(), 25);
    let moved = scratch.dir.with_file_name("moved");
    fs::rename(&scratch.dir, &moved).unwrap();
    let new = scratch.open(&small_segments());
    put_each(&new, 1..36);
    new.close().unwrap();
    let before = contents(&scratch.dir);

    put_each(&old, 26..46);
    old.advance(5).unwrap();
    assert_displaced(old.sync());
    assert_displaced(old.close());

    assert!(contents(&scratch.dir) == before);
    assert_eq!(inspect::verify(&moved, |_| {}).unwrap().damage, []);
    assert_holds(&Spool::open(&moved).unwrap(), 6..46);
}

#[test]
fn ingest_confirms_no_event_once_its_directory_is_removed() {
    let scratch = Scratch::new();
    let ingest = Ingest::open(&scratch.dir).unwrap();
    ingest.submit("a", b"kept").unwrap().wait().unwrap();
    fs::remove_dir_all(&scratch.dir).unwrap();
    assert!(ingest.submit("a", b"lost").unwrap().wait().is_err());
    ingest.shutdown(Duration::from_millis(100));
}

#[test]
fn a_persister_acknowledges_nothing_once_its_checkpoint_is_removed() {
    let scratch = Scratch::new();
    let persister = Persister::open(&scratch.dir, "rs0").unwrap();
    persister.inject_batch(&records(1..4)).unwrap();
    persister.start_disk_apply().unwrap();
    assert_eq!(persister.pull(2, Duration::ZERO).unwrap().len(), 2);
    fs::remove_dir_all(scratch.dir.join("checkpoint")).unwrap();
    let error = persister.acknowledge(ts(2)).unwrap_err();
    let cause = error.source().and_then(|cause| cause.downcast_ref());
    assert_matches!(cause, Some(Error::Displaced { .. }));
    assert!(!error.is_retryable());
}

#[test]
fn a_forked_child_can_neither_use_the_spool_nor_harm_it() {
    let (scratch, spool) = Scratch::spool(&Options::new(), 10);
    let spool = in_a_fork(spool, |spool| {
        let results = [
            spool.put(&record(11)).err(),
            spool.read_batch(1).err(),
            spool.read_all().next().unwrap().err(),
            spool.reader(1).err(),
            spool.get(1).err(),
            spool.find_after(ts(1)).err(),
            spool.last_write_data().err(),
            spool.advance(1).err(),
            spool.sync().err(),
            spool.wait_synced(1).err(),
            spool.close().err(),
            spool.delete().err(),
        ];
        for result in results {
            assert_matches!(result, Some(Error::Forked));
        }
        drop(spool);
        let own = Scratch::spool(&Options::new(), 3);
        assert_holds(&own.1, 1..4);
    });
    assert_matches!(Spool::open(&scratch.dir), Err(Error::Locked { .. }));
    put_each(&spool, 11..21);
    spool.close().unwrap();
    assert_holds(&scratch.open(&Options::new()), 1..21);
}

#[test]
fn a_forked_child_can_harm_neither_ingest_nor_a_persister() {
    let [events, log] = [(); 2].map(|()| Scratch::new());
    let both = (
        Ingest::open(&events.dir).unwrap(),
        Persister::open(&log.dir, "rs0").unwrap(),
    );
    let (ingest, persister) = in_a_fork(both, |(ingest, persister)| {
        assert_eq!(
            ingest.submit("a", b"").unwrap_err().reason,
            RejectReason::Forked
        );
        assert_matches!(persister.inject(&record(1)), Err(Error::Forked));
        assert_matches!(persister.start_disk_apply(), Err(Error::Forked));
        assert_matches!(persister.close(), Err(Error::Forked));
    });
    assert_matches!(Ingest::open(&events.dir), Err(Error::Locked { .. }));
    assert_matches!(Persister::open(&log.dir, "rs0"), Err(Error::Locked { .. }));
    assert_eq!(ingest.submit("a", b"").unwrap().wait().unwrap().seq, 1);
    persister.inject(&record(1)).unwrap();
}

#[test]
fn a_spool_outlasts_a_shortage_of_descriptors() {
    // The limit is the whole process's, so the test has one of its own.
    in_a_fork((), |()| {
        let limit = libc::rlimit {
            rlim_cur: 1024,
            rlim_max: 1024,
        };
        // SAFETY: `limit` is a valid `rlimit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let (scratch, spool) = Scratch::spool(&small_segments(), 29);
        let taken: Vec<_> = iter::from_fn(|| File::open("/").ok()).collect();

        put_each(&spool, 30..31);
        let error = spool.put(&record(31)).unwrap_err();
        assert!(error.is_retryable(), "{error}");
        assert!(error.source().unwrap().is::<io::Error>());
        spool.advance(20).unwrap();
        spool.sync().unwrap();
        assert_eq!(spool.stats().segments, 1);

        drop(taken);
        put_each(&spool, 31..41);
        spool.close().unwrap();
        assert_holds(&scratch.open(&Options::new()), 21..41);
    });
}

#[test]
fn a_spool_that_stays_drained_gives_its_space_back() {
    let durabilities = [Durability::Background, Durability::EachCommit];
    thread::scope(|scope| {
        for durability in durabilities {
            scope.spawn(move || {
                let (scratch, spool) = Scratch::spool(&manual_sync().durability(durability), 0);
                let large: Vec<_> = (1..=5).map(|seq| sized_record(seq, 4 << 20)).collect();
                for record in large.iter().chain([&record(6)]) {
                    spool.put(record).unwrap();
                }
                spool.advance(6).unwrap();
                wait_until(|| files(&scratch.dir).len() == 2);
                assert!(total_len(&files(&scratch.dir)) < 20 << 10);
                assert_holds(&spool, 7..7);
                put_each(&spool, 7..8);
                assert!(total_len(&files(&scratch.dir)) < 100 << 10);
            });
        }
    });
}

#[test]
fn a_batch_keeps_its_bytes_when_a_later_open_cuts_its_records() {
    let (scratch, spool) = Scratch::spool(&manual_sync(), 1000);
    let batch = spool.read_batch(1000).unwrap();
    // The close fails, so the records are not known to be synced. Then one of them is damaged.
    let moved = scratch.dir.with_file_name("moved");
    fs::rename(&scratch.dir, &moved).unwrap();
    assert_displaced(spool.close());
    fs::rename(&moved, &scratch.dir).unwrap();
    overwrite(&scratch.segments()[0], frame_offset(1), &[0; 4]);

    let spool = scratch.open(&manual_sync());
    assert_holds(&spool, 1..2);
    spool.put_batch(&records(5000..6000)).unwrap();
    assert_batch(&batch, 1..1001);
}

#[test]
#[ignore = "needs root"]
fn files_that_root_makes_keep_the_spools_owner() {
    const SERVICE: u32 = 4321;
    for dir_owner in [SERVICE, 0] {
        let scratch = Scratch::closed(35);
        for file in files(&scratch.dir) {
            chown(file, Some(SERVICE), Some(SERVICE)).unwrap();
        }
        chown(&scratch.dir, Some(dir_owner), Some(dir_owner)).unwrap();
        // A link where a new file will go must not lead root's write elsewhere.
        let outside = scratch.dir.with_file_name("outside");
        fs::write(&outside, "root's").unwrap();
        std::os::unix::fs::symlink(&outside, scratch.dir.join("meta.tmp")).unwrap();

        flip_bit(&scratch.segments()[1], frame_offset(3));
        assert_eq!(
            inspect::repair(&scratch.dir, |_| {})
                .unwrap()
                .set_aside
                .len(),
            1
        );
        let spool = scratch.open(&small_segments());
        put_each(&spool, 36..60);
        spool.close().unwrap();

        for file in files(&scratch.dir) {
            let found = file.metadata().unwrap();
            assert_eq!((found.uid(), found.gid()), (SERVICE, SERVICE), "{file:?}");
        }
        assert_eq!(fs::read(&outside).unwrap(), b"root's");
        assert_eq!(outside.metadata().unwrap().uid(), 0);
    }
}
