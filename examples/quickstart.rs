//! Spools a slice of a real oplog, reopens the spool, replays it, compares, and deletes it.

use std::error::Error;
use std::io::Cursor;

use oplog_spool::Spool;
use oplog_spool::bson::RawDocumentBuf;

const OPLOG: &[u8] = include_bytes!("../tests/data/oplog-shop.bson");

fn main() -> Result<(), Box<dyn Error>> {
    let temp = tempfile::tempdir()?;
    let dir = temp.path().join("oplog");

    let spool = Spool::open(&dir)?;
    let mut input = Cursor::new(OPLOG);
    while input.position() < OPLOG.len() as u64 {
        spool.put(RawDocumentBuf::from_reader(&mut input)?.as_bytes())?;
    }
    println!(
        "spooled {} oplog entries, {} bytes",
        spool.depth(),
        OPLOG.len()
    );
    spool.close()?;

    let spool = Spool::open(&dir)?;
    let ts = spool.last_write_ts()?.ok_or("the last entry has no ts")?;
    println!(
        "reopened: the source would be read again from {}:{}",
        ts.time, ts.increment
    );

    let (mut replayer, mut replayed) = (spool.consumer("replayer")?, Vec::new());
    while spool.depth() > 0 {
        let batch = replayer.read_batch(100)?;
        for record in &batch {
            replayed.extend_from_slice(record.bytes());
        }
        // Acknowledge only once the batch is applied, so that a crash replays it.
        replayer.ack_batch(&batch)?;
    }
    assert!(replayed == OPLOG, "the replay differs from the oplog");
    println!("replayed {} bytes, identical to the input", replayed.len());

    spool.delete()?;
    println!("deleted the spool");
    Ok(())
}
