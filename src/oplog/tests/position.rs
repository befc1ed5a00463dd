//! Stored positions, and the sequence validator.

use super::entries::{to_entry_id, to_ts};
use crate::oplog::position::SequenceError::{CannotResume, OutOfOrder};
use crate::oplog::position::{EntryId, Position, SequenceValidator};

fn build_position(applied_seq: u64, oldest_open_seq: Option<u64>) -> Position {
    Position {
        applied: Some(to_entry_id(applied_seq)),
        oldest_open: oldest_open_seq.map(to_entry_id),
        operations: 0,
    }
}

#[test]
fn a_run_may_start_anywhere_up_to_the_resume_point() {
    for (position, last_valid_seq) in [
        (build_position(9, None), 10),
        (build_position(9, Some(4)), 4),
    ] {
        for seq in 1..12 {
            let result = SequenceValidator::new(position).check_entry(to_entry_id(seq), b"");
            assert_eq!(
                matches!(result, Err(CannotResume(_))),
                seq > last_valid_seq,
                "{seq}"
            );
        }
    }
}

#[test]
fn another_spools_record_at_the_position_is_rejected() {
    let (ts, seq) = (to_ts(3), Some(9));
    let result =
        SequenceValidator::new(build_position(9, None)).check_entry(EntryId { ts, seq }, b"");
    assert!(matches!(result, Err(CannotResume(_))));
}

#[test]
fn only_an_identical_entry_may_repeat_a_timestamp() {
    let check_second = |ts_seq, seq, bytes: &[u8]| {
        let mut validator = SequenceValidator::new(Position::default());
        assert_eq!(validator.check_entry(to_entry_id(5), b"first"), Ok(false));
        validator.check_entry(
            EntryId {
                ts: to_ts(ts_seq),
                seq: Some(seq),
            },
            bytes,
        )
    };
    assert_eq!(check_second(8, 6, b"second"), Ok(false));
    assert_eq!(check_second(5, 6, b"first"), Ok(true));
    for result in [
        check_second(5, 6, b"other"),
        check_second(4, 6, b"first"),
        check_second(8, 7, b"gap"),
    ] {
        assert!(matches!(result, Err(OutOfOrder(_))));
    }
}
