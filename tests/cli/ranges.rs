//! Choosing records.

use crate::common::*;
use crate::support::*;

#[test]
fn bounds_are_inclusive() {
    let scratch = Scratch::closed(30);
    for (options, seqs) in [
        ("--from-seq 10 --to-seq 21", 10..22),
        ("--from-ts Timestamp(10,1) --to-ts Timestamp(21,1)", 10..22),
        ("--from-ts Timestamp(10,2) --to-ts Timestamp(21,0)", 11..21),
        (
            "--from-ts 1970-01-01T00:00:10Z --to-ts 1970-01-01T01:00:21+01:00",
            10..22,
        ),
        (
            "--from-seq 5 --from-ts Timestamp(8,1) --to-seq 12 --to-ts Timestamp(20,1)",
            8..13,
        ),
        ("--from-seq 0 --to-seq 18446744073709551615", 1..31),
        ("--from-seq 31", 0..0),
        ("--from-ts 0:0", 1..31),
        ("--from-ts Timestamp(7,2) --to-ts Timestamp(7,9)", 0..0),
    ] {
        println!("{options}");
        scratch
            .run(&format!("export {options}"))
            .quiet()
            .exports(seqs.clone());
        assert_eq!(
            scratch.run(&format!("dump {options}")).quiet().dumped(),
            list(seqs)
        );
    }
}

#[test]
fn a_start_after_damage_is_found() {
    let scratch = Scratch::damaged();
    for line in ["export --from-seq 25", "export --from-ts Timestamp(25,1)"] {
        scratch.run(line).quiet().exports(25..31);
    }
}

#[test]
fn a_start_among_consumed_records_is_not_passed_over_in_silence() {
    let scratch = Scratch::closed(30);
    scratch.run("advance --through-seq 12").exits(0);
    scratch.run("export").quiet().exports(13..31);
    scratch
        .run("export --from-ts Timestamp(13,1)")
        .quiet()
        .exports(13..31);
    scratch
        .run("export --from-seq 12")
        .exits(1)
        .says("the oldest that can be read is 13");
    scratch
        .run("export --from-ts Timestamp(5,1)")
        .exits(1)
        .says("may lack its start")
        .exports(0..0);
    let run = scratch.run("dump --from-ts Timestamp(5,1)").exits(0);
    assert_eq!(run.says("may lack its start").dumped(), list(13..31));
}

#[test]
fn tail_counts_back_from_the_end_of_the_range() {
    let scratch = Scratch::closed(30);
    for (options, seqs) in [
        ("3", 28..31),
        ("0", 0..0),
        ("99", 1..31),
        ("3 --to-seq 11", 9..12),
        ("3 --to-ts Timestamp(11,1)", 9..12),
        ("3 --from-seq 30", 30..31),
    ] {
        let run = scratch.run(&format!("dump --tail {options}")).quiet();
        assert_eq!(run.dumped(), list(seqs), "{options}");
    }
}
