//! A durable outbox, with retries, dead letters and a graceful shutdown: `cargo run --example outbox`.

use std::{io, thread, time::Duration};

use oplog_spool::{BoxError, Spool};

fn main() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    let spool = Spool::open(&directory)?;
    let worker = spool.worker("mailer")?.max_attempts(5).concurrency(8);
    let runner = worker.clone();
    let thread = thread::spawn(move || runner.run(|record| send_mail(record.payload())));

    spool.put_bytes(b"Welcome, Ada")?; // a kill cannot undo this

    assert!(worker.wait_until_idle(Duration::from_secs(60)));
    println!("{:?}", worker.shutdown(Duration::from_secs(20)));
    thread.join().expect("run catches the handler's panics")?;
    Ok(spool.close()?)
}

/// Stands for a call to a mail server.
fn send_mail(message: Option<&[u8]>) -> io::Result<()> {
    let message = message.ok_or(io::ErrorKind::InvalidData)?;
    println!("sent {:?}", String::from_utf8_lossy(message));
    Ok(())
}
