//! Bounds on `ts`: how they are written, and what a spool can answer.

use oplog_spool::bson::rawdoc;
use oplog_spool::inspect::{Selection, Snapshot};

use crate::common::*;
use crate::support::*;

/// 2023-11-14T22:13:20Z.
const T: u64 = 1_700_000_000;

/// A spool of [`record`]s that are these many seconds after [`T`].
fn spool_at(seconds: impl IntoIterator<Item = u64>) -> Scratch {
    let documents: Vec<_> = seconds.into_iter().map(|at| record(T + at)).collect();
    Scratch::holding(&documents)
}

#[test]
fn every_form_of_a_timestamp_is_read() {
    let scratch = spool_at(0..6);
    for text in [
        "1700000002:1",
        "7301444411789934593",
        "Timestamp(1700000002, 1)",
        "Timestamp({ t: 1700000002, i: 1 })",
        r#"{"$timestamp":{"t":1700000002,"i":1}}"#,
        r#"{ "$timestamp" : { "i" : 1, "t" : 1700000002 } }"#,
        "2023-11-14T22:13:22Z",
        "2023-11-14 22:13:22Z",
        "2023-11-15T06:13:22+08:00",
        "2023-11-15T06:13:22+0800",
        "2023-11-14T17:13:22-0500",
    ] {
        let mut export = command(&scratch.dir, "export");
        let run = Run::of(export.args(["--from-ts", text, "--to-ts", text]));
        run.quiet().exports([T + 2]);
    }
}

#[test]
fn an_integer_from_after_2038_may_be_negative() {
    let scratch = Scratch::holding(&records(2_200_000_000..2_200_000_003));
    let integer = (2_200_000_001u64 << 32 | 1).cast_signed();
    let run = scratch.run(&format!("export --from-ts={integer}"));
    run.quiet().exports(2_200_000_001..2_200_000_003);
}

#[test]
fn a_mistyped_time_is_refused_with_its_cause() {
    let scratch = spool_at(0..6);
    for (text, cause) in [
        ("20231114221320", "Unix time or a date"),
        ("20231114221320000", "Unix time or a date"),
        ("1700000000", "Unix time"),
        ("1700000000000", "Unix time"),
        ("1700000000000000", "Unix time"),
        ("1700000000000000000", "Unix time"),
        ("-3600", "Unix time"),
        ("22:13", "before 2001"),
        ("00:00", "before 2001"),
        ("170000000:5", "before 2001"),
        ("20231114:2213", "before 2001"),
        ("2023-11-14T22:13:20", "lacks a time zone"),
        ("2023-11-14T22:13", "lacks a time zone"),
        ("22:13:20", "write T:I"),
        ("1700000000000:5", "write T:I"),
        ("20231114221320000000", "write T:I"),
        ("Timestamp({t:1700000000,t:5})", "write T:I"),
        ("Timestamp(1700000000,5,6)", "write T:I"),
    ] {
        for option in ["--from-ts", "--to-ts"] {
            let run = scratch.run(&format!("export {option}={text}"));
            run.exits(2).says(cause).exports(0..0);
        }
    }
}

#[test]
fn a_bound_outside_the_spool_fails_an_export_and_is_named_by_dump() {
    let scratch = spool_at(0..6);
    let covers = "covers 1700000000:1 (2023-11-14T22:13:20Z) to 1700000005:1";
    for (options, cause, dumped) in [
        ("--to-ts 2023-11-14T23:13:20Z", "ends after", 6),
        ("--to-ts 1700000005:2", "ends after", 6),
        ("--to-ts 1700000009:1 --to-seq 7", "ends after", 6),
        ("--to-ts 2023-11-14T21:13:20Z", "ends before", 0),
        ("--from-ts 2023-11-14T21:13:20Z", "--from-ts is before", 6),
        ("--from-ts 2023-11-14T23:13:20Z", "--from-ts is after", 0),
    ] {
        let run = scratch.run(&format!("export {options}"));
        run.exits(1).says(cause).says(covers).exports(0..0);
        let run = scratch.run(&format!("dump {options}"));
        assert_eq!(run.exits(0).says(covers).dumped().len(), dumped);
    }
}

#[test]
fn the_first_and_last_seconds_are_covered_unless_they_may_have_had_more() {
    let line = "export --from-ts 2023-11-14T22:13:20Z --to-ts 2023-11-14T22:13:25Z";
    let scratch = spool_at(0..6);
    scratch.run(line).quiet().exports(T..T + 6);

    let spool = scratch.open(&manual_sync());
    spool.put(&record(T + 5)).unwrap();
    spool.sync().unwrap();
    scratch.run(line).exits(1).says("ends after");
    spool.advance_to(2).unwrap();
    spool.close().unwrap();
    let run = scratch.run("export --from-ts 2023-11-14T22:13:21Z");
    run.exits(1).says("consumed");
}

#[test]
fn a_spool_without_unread_records_covers_no_time() {
    let drained = spool_at(0..6);
    drained.run("advance --through-seq 6").exits(0);
    for scratch in [drained, spool_at([])] {
        for bound in ["--to-ts 1700000003:1", "--from-ts 1700000005:1"] {
            let run = scratch.run(&format!("export {bound}"));
            run.exits(1).says("no unread record");
        }
    }
}

#[test]
fn a_record_without_a_ts_fails_a_time_range() {
    for other in [
        rawdoc! { "seq": 1 },
        rawdoc! { "ts": 7_301_444_403_200_000_005_i64 },
    ] {
        let scratch = Scratch::holding(&[record(T), other.into_bytes(), record(T + 2)]);
        for line in [
            "export --from-ts 1700000000:1",
            "export --to-ts 1700000002:1",
            "dump --tail 1 --to-ts 1700000002:1",
        ] {
            let run = scratch.run(line).exits(1);
            run.says("record 2").says("no top-level ts").exports(0..0);
        }
        let run = scratch.run("export --from-seq 3 --to-ts 1700000002:1");
        run.quiet().exports([T + 2]);
    }
}

#[test]
fn a_range_over_falling_timestamps_fails_before_any_record() {
    let scratch = spool_at((0..6).rev());
    for line in ["export --to-ts 1700000002:1", "dump --from-ts 1700000002:1"] {
        scratch.run(line).exits(1).says("ts falls").exports(0..0);
    }
}

#[test]
fn a_fall_matters_only_to_a_range_that_it_reaches() {
    let scratch = spool_at([0, 1, 2, 3, 2, 3, 4, 4, 5]);
    let export = |options| scratch.run(&format!("export {options}"));
    export("--to-ts 1700000001:1").quiet().exports(T..T + 2);
    export("--from-ts 1700000004:1 --to-ts 1700000004:1")
        .quiet()
        .exports([T + 4, T + 4]);
    export("--to-ts 1700000002:1").exits(1).says("--to-seq 4");
    export("--to-ts 1700000002:1 --to-seq 4")
        .quiet()
        .exports(T..T + 3);
}

#[test]
fn any_time_range_is_right_or_fails() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut answered, mut refused) = (0, 0);
    for _ in 0..rounds(30) {
        let mut times: Vec<u64> = (0..12).map(|_| random.u64(1..12)).collect();
        times.sort_unstable();
        let is_sorted = random.bool();
        if !is_sorted {
            times.swap(random.usize(..12), random.usize(..12));
        }
        let scratch = spool_at(times.iter().copied());
        for _ in 0..20 {
            let from = random.u64(0..13);
            let to = random.u64(from..13);
            let mut selection = Selection::default();
            (selection.from_ts, selection.to_ts) = (Some(ts(T + from)), Some(ts(T + to)));
            let Ok(batches) = Snapshot::open(&scratch.dir).unwrap().select(selection) else {
                assert!(!is_sorted, "{from} to {to} of {times:?}");
                refused += 1;
                continue;
            };
            let found: Vec<_> = batches.flat_map(|batch| batch.unwrap().seqs()).collect();
            let is_within = |&seq: &u64| (from..=to).contains(&times[seq as usize - 1]);
            let expected: Vec<_> = (1..=12).filter(is_within).collect();
            assert_eq!(found, expected, "{from} to {to} of {times:?}");
            answered += 1;
        }
    }
    assert!(answered > 0 && refused > 0);
}

#[test]
fn damage_fails_a_time_range_only_if_it_may_be_within_it() {
    let scratch = Scratch::damaged();
    let run = scratch.run("export --to-ts Timestamp(14,1)");
    run.quiet().exports(1..15);
    let run = scratch.run("export --from-ts Timestamp(12,1) --to-ts Timestamp(14,2)");
    run.exits(1).says("record 15").exports(12..15);
}
