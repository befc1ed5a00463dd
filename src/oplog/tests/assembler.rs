//! The transaction assembler.

use bson::{Document, doc};
use fastrand::Rng;

use super::entries::*;
use crate::oplog::assembler::TransactionAssembler;
use crate::oplog::decoder::Decoder;
use crate::oplog::entry::TransactionPart;
use crate::oplog::event::SourceEvent;

fn assemble_entry(
    assembler: &mut TransactionAssembler,
    bytes: &[u8],
    seq: u64,
) -> Result<Vec<SourceEvent>, String> {
    let mut events = Decoder::default()
        .decode_entry(bytes, to_entry_id(seq))?
        .clone();
    if let Some(part) = TransactionPart::parse(bytes) {
        assembler.assemble_entry(to_entry_id(seq), &part, &mut events)?;
    }
    Ok(events)
}

/// The result of the last of `parts`, each of which is its previous entry and its command.
fn assemble_parts<const N: usize>(parts: [(u64, Document); N]) -> Result<Vec<SourceEvent>, String> {
    let (mut assembler, mut result) = (TransactionAssembler::default(), Ok(Vec::new()));
    for (seq, (previous_seq, command)) in (10..).zip(parts) {
        let bytes = encode_entry(build_transaction_part(1, previous_seq, command), seq);
        result = assemble_entry(&mut assembler, &bytes, seq);
    }
    result
}

#[test]
fn interleaved_transactions_take_effect_whole_at_their_commits() {
    for seed in 0..SEED_COUNT {
        let mut assembler = TransactionAssembler::default();
        for entry in generate_history(&mut Rng::with_seed(seed)) {
            let events = assemble_entry(&mut assembler, &entry.bytes, entry.seq).unwrap();
            assert_eq!(list_ids(&events), entry.committed_ids, "seed {seed}");
            let oldest_open = assembler.iter().filter_map(|open| open.first.seq).min();
            assert_eq!(oldest_open, entry.oldest_open_seq, "seed {seed}");
        }
    }
}

#[test]
fn a_missing_part_is_an_error_unless_the_transaction_aborts() {
    let partial = || doc! { "applyOps": [], "partialTxn": true };
    for result in [
        assemble_parts([(9, doc! { "commitTransaction": 1 })]),
        assemble_parts([(9, partial())]),
        assemble_parts([(0, partial()), (9, doc! { "applyOps": [], "count": 0 })]),
        assemble_parts([(0, partial()), (0, partial())]),
    ] {
        assert!(result.unwrap_err().contains("not whole"));
    }
    assert!(
        assemble_parts([(9, doc! { "abortTransaction": 1 })])
            .unwrap()
            .is_empty()
    );
}

#[test]
fn a_transactions_ddl_precedes_its_writes() {
    let (insert, create) = (
        build_insert("a.b", doc! { "_id": 1 }),
        build_command("a", doc! { "create": "c" }),
    );
    let events = assemble_parts([(0, doc! { "applyOps": [&insert, create, &insert] })]).unwrap();
    assert_eq!(
        Vec::from_iter(events.iter().map(SourceEvent::is_ddl)),
        [true, false, false]
    );
}
