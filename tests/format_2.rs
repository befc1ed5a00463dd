//! A directory in version 2 of the format, which every later version must open whole.

#[expect(unused_macros, reason = "other tests need them")]
mod common;

use std::time::Duration;

use common::*;
use oplog_spool::Options;

#[test]
fn a_killed_spool_keeps_its_consumers_and_what_it_retained() {
    #[derive(serde::Deserialize)]
    struct Value {
        data: Vec<u8>,
    }

    let scratch = Scratch::copy_of(&data_path("format-2/consumers"));
    let spool = scratch.open(&Options::new().retain_for(Duration::MAX));
    let consumers = spool.consumers().unwrap();
    let positions = Vec::from_iter(consumers.iter().map(|it| (it.name.as_str(), it.position)));
    assert_eq!(positions, [("ahead", 26), ("behind", 13)]);

    let batch = spool.reader(1).unwrap().read_batch(99).unwrap();
    assert_eq!(batch.seqs(), 1..42);
    for record in batch.iter().take(40) {
        let expected = format!("record {}", record.seq());
        assert_eq!(record.payload(), Some(expected.as_bytes()));
    }
    assert_eq!(
        batch.last().unwrap().value::<Value>().unwrap().data,
        [1, 2, 3]
    );
}
