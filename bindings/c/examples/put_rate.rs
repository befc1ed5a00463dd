//! Rust's side of the Go benchmark: prints the nanoseconds that a put of 256 bytes takes.

use std::time::Instant;

use oplog_spool::{BoxError, Spool, record_from_bytes};

fn main() -> Result<(), BoxError> {
    let count: u32 = std::env::args()
        .nth(1)
        .ok_or("give a number of puts")?
        .parse()?;
    let (dir, record) = (tempfile::tempdir()?, record_from_bytes(&[7; 238])?);
    let (spool, start) = (Spool::open(&dir)?, Instant::now());
    for _ in 0..count {
        spool.put(&record)?;
    }
    println!("{}", start.elapsed().as_nanos() as f64 / f64::from(count));
    Ok(spool.delete()?)
}
