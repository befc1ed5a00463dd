//! Setting records aside, resubmitting them and purging them.

use std::fs;
use std::path::PathBuf;

use oplog_spool::bson::{DateTime, doc};
use oplog_spool::inspect::{self, DeadLetters};
use oplog_spool::{Error, Options, PermanentError, Record, Spool};
use parking_lot::Mutex;

use super::{create_worker, fail_if, list_letter_seqs, run_during, run_until_idle};
use crate::common::*;

fn create_letters(count: u64) -> (Scratch, Spool, DeadLetters) {
    let (scratch, spool) = Scratch::spool(&Options::new(), count);
    run_until_idle(&create_worker(&spool), |_| {
        Err(PermanentError::new("rejected").into())
    });
    let letters = DeadLetters::open(&scratch.dir).unwrap();
    (scratch, spool, letters)
}

fn get_store_path(scratch: &Scratch, suffix: &str) -> PathBuf {
    scratch
        .dir
        .join(format!("worker-6d61696c6572.dead-letters{suffix}"))
}

#[test]
fn letter_has_its_record_and_last_error() {
    let (scratch, spool) = Scratch::spool(&Options::new(), 3);
    // This record has the fields of a dead letter's note.
    let seqs = doc! { "start": 1, "end": 2 };
    let lookalike = doc! { "instance": spool.id(), "seqs": seqs, "reason": "", "set_aside_at": DateTime::now() };
    spool.put(&lookalike.to_vec().unwrap()).unwrap();
    let worker = create_worker(&spool).max_attempts(3);
    run_until_idle(&worker, |record| match record.seq() {
        1 => Err(format!("failure {}", worker.stats().failures + 1).into()),
        2 => panic!("no address"),
        3 => Ok(()),
        // This wrapper hides the type of the error in it.
        _ => Err(std::io::Error::other(PermanentError::new("not a mail")).into()),
    });
    let letters = DeadLetters::open(&scratch.dir).unwrap().list().unwrap();
    let found = Vec::from_iter(letters.map(Result::unwrap).map(|letter| {
        let record = letter.record().unwrap();
        (
            record.seq(),
            record.bytes().to_vec(),
            letter.attempts.unwrap(),
            letter.reason,
        )
    }));
    let expected = [
        (1, record(1), 3, "failure 3".into()),
        (2, record(2), 3, "the handler panicked: no address".into()),
        (4, lookalike.to_vec().unwrap(), 1, "not a mail".into()),
    ];
    assert_eq!(found, expected);
}

#[test]
fn resubmitted_records_go_only_to_their_worker() {
    let (scratch, spool, letters) = create_letters(600);
    let mut other = spool.consumer("other").unwrap();
    assert_eq!(
        letters
            .resubmit(|letter| letter.seqs.start % 2 == 0)
            .unwrap(),
        300
    );
    assert_eq!(
        letters.resubmit(|letter| letter.seqs.start == 2).unwrap(),
        0
    );
    assert!(
        letters
            .list()
            .unwrap()
            .flatten()
            .all(|letter| letter.is_resubmitted == (letter.seqs.start % 2 == 0))
    );

    let (worker, handled_seqs) = (
        create_worker(&spool).max_attempts(2),
        Mutex::new(Vec::new()),
    );
    let handler = |handled: Record<'_>| {
        fail_if(handled.seq() == 7 || handled.bytes() != record(handled.seq()))?;
        handled_seqs.lock().push(handled.seq());
        Ok(())
    };
    run_during(&worker, handler, || {
        assert!(worker.wait_until_idle(TEST_TIMEOUT));
        assert!(handled_seqs.lock().drain(..).eq((2..=600).step_by(2)));
        for expected_count in [300, 1] {
            assert_eq!(letters.resubmit(|_| true).unwrap(), expected_count);
            assert!(worker.wait_until_idle(TEST_TIMEOUT));
            assert_eq!(list_letter_seqs(&scratch), [7]);
        }
    });
    assert_eq!(
        (handled_seqs.lock().len(), worker.stats().failures),
        (299, 4)
    );
    assert!(other.read_batch(1).unwrap().is_empty());
}

#[test]
fn purge_removes_only_the_selected_letters() {
    let (scratch, spool, letters) = create_letters(5);
    letters.resubmit(|letter| letter.seqs.start == 4).unwrap();
    assert_eq!(
        letters.purge(|letter| letter.seqs.start % 2 == 0).unwrap(),
        2
    );
    assert_eq!(list_letter_seqs(&scratch), [1, 3, 5]);
    let worker = create_worker(&spool);
    run_until_idle(&worker, |_| Ok(()));
    assert_eq!(worker.stats().successes, 0);
    assert_eq!(letters.purge(|_| true).unwrap(), 3);
    assert_eq!(
        Spool::open(get_store_path(&scratch, "")).unwrap().depth(),
        0
    );
}

#[test]
fn purge_works_while_a_worker_keeps_adding_letters() {
    let (scratch, spool) = Scratch::spool(&Options::new(), 100_000);
    let (worker, letters) = (
        create_worker(&spool),
        DeadLetters::open(&scratch.dir).unwrap(),
    );
    let mut purged_count = 0;
    run_during(
        &worker,
        |_| Err(PermanentError::new("rejected").into()),
        || {
            wait_until(|| worker.stats().dead_letters > 0);
            purged_count = letters.purge(|_| true).unwrap();
        },
    );
    let expected = purged_count + 1..=worker.stats().dead_letters;
    assert!(purged_count > 0 && list_letter_seqs(&scratch).into_iter().eq(expected));
}

#[test]
fn damaged_letter_is_reported_and_holds_up_no_other() {
    let (scratch, spool, letters) = create_letters(3);
    letters.resubmit(|_| true).unwrap();
    let mut segments = files(&get_store_path(&scratch, ""));
    segments.retain(|path| path.extension().is_some_and(|extension| extension == "seg"));
    flip_bit(&segments[0], 70);
    let worker = create_worker(&spool);
    run_until_idle(&worker, |_| Ok(()));
    assert_eq!(worker.stats().successes, 2);
    assert!(matches!(
        letters.list().unwrap().next(),
        Some(Err(Error::Corrupt { .. }))
    ));
    assert!(matches!(
        letters.purge(|_| true),
        Err(Error::Corrupt { .. })
    ));
}

#[test]
fn markers_of_a_deleted_store_do_not_apply_to_its_successor() {
    let (scratch, spool, letters) = create_letters(3);
    letters.purge(|letter| letter.seqs.start == 2).unwrap();
    letters.resubmit(|_| true).unwrap();
    inspect::delete(get_store_path(&scratch, ""), true).unwrap();
    put_each(&spool, 4..7);
    run_until_idle(&create_worker(&spool).max_attempts(1), |_| fail_if(true));
    assert_eq!(list_letter_seqs(&scratch), [4, 5, 6]);

    fs::write(get_store_path(&scratch, ".removed"), "damaged").unwrap();
    assert!(matches!(
        letters.purge(|_| true),
        Err(Error::Corrupt { .. })
    ));
}

#[test]
fn letters_outlive_their_consumer_and_go_with_their_spool() {
    let (scratch, spool, _) = create_letters(2);
    assert!(spool.remove_consumer("mailer").unwrap());
    spool.close().unwrap();
    assert!(matches!(
        inspect::delete(&scratch.dir, false),
        Err(Error::NotDrained { .. })
    ));
    assert_eq!(list_letter_seqs(&scratch), [1, 2]);

    let spool = scratch.open(&Options::new());
    drop(create_worker(&spool));
    spool.delete().unwrap();
    assert!(!scratch.dir.exists());
}

#[test]
fn letters_that_the_worker_has_taken_back_can_be_withdrawn() {
    let (scratch, spool, letters) = create_letters(5);
    let worker = create_worker(&spool);
    let resubmit_all = || {
        assert_eq!(letters.resubmit(|_| true).unwrap(), 5);
        wait_until(|| worker.stats().unfinished_records == 5);
    };
    run_during(
        &worker,
        |_| fail_if(true),
        || {
            resubmit_all();
            // The remedy for a damaged marker file must delete no letter.
            fs::remove_file(get_store_path(&scratch, ".resubmitted")).unwrap();
            assert!(worker.wait_until_idle(TEST_TIMEOUT));
            resubmit_all();
            assert_eq!(letters.purge(|_| true).unwrap(), 5);
            assert!(worker.wait_until_idle(TEST_TIMEOUT));
        },
    );
}

#[test]
fn resubmission_drains_a_store_that_is_at_its_cap() {
    let (scratch, spool) = Scratch::spool(&Options::new().max_bytes(200 << 10), 0);
    let (worker, is_fixed) = (create_worker(&spool), Mutex::new(false));
    let handler = |_: Record<'_>| match *is_fixed.lock() {
        true => Ok(()),
        false => Err(PermanentError::new("rejected").into()),
    };
    run_during(&worker, handler, || {
        for _ in 0..15 {
            wait_until(|| spool.put_bytes(&[0; 20_000]).is_ok());
        }
        wait_until(|| {
            worker
                .stats()
                .last_error
                .is_some_and(|error| error.contains("cap"))
        });
        *is_fixed.lock() = true;
        DeadLetters::open(&scratch.dir)
            .unwrap()
            .resubmit(|_| true)
            .unwrap();
        assert!(worker.wait_until_idle(TEST_TIMEOUT));
    });
    assert_eq!(
        (worker.stats().successes, list_letter_seqs(&scratch).len()),
        (14, 1)
    );
}

#[test]
fn numbers_that_a_repair_reassigns_are_not_skipped() {
    let (scratch, spool) = Scratch::spool(&small_segments(), 20);
    let worker = create_worker(&spool).concurrency(2);
    let handler = |record: Record<'_>| match record.seq() {
        20 => Err(PermanentError::new("rejected").into()),
        seq => fail_if(seq == 1),
    };
    run_during(&worker, handler, || {
        wait_until(|| worker.stats().unfinished_records == 1)
    });
    spool.close().unwrap();
    fs::remove_file(scratch.segments().pop().unwrap()).unwrap();
    for name in ["meta", "cursor", "consumer-6d61696c6572"] {
        fs::remove_file(scratch.dir.join(name)).unwrap();
    }
    inspect::repair(&scratch.dir, |_| {}).unwrap();

    let spool = scratch.open(&small_segments());
    assert_eq!(spool.stats().write_seq, 10);
    spool.put_batch(&records(101..111)).unwrap();
    let worker = create_worker(&spool);
    run_until_idle(&worker, |record| {
        if record.seq() == 20 {
            handler(record)
        } else {
            Ok(())
        }
    });
    assert_eq!(
        (worker.stats().successes, list_letter_seqs(&scratch)),
        (19, vec![20, 20])
    );
}
