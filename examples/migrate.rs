//! The `migrate` command as a library call. If it is killed, the next run resumes.
//!
//! `MONGODB_URI=... MONGODB_TARGET_URI=... cargo run --features mongodb --example migrate -- DIR`
//!
//! To cut over, stop the source's writes, and run it a second time with `finish` after `DIR`.

use std::time::Duration;
use std::{env, thread};

use oplog_spool::BoxError;
use oplog_spool::migrate::{Migration, Stage};

fn main() -> Result<(), BoxError> {
    let directory = env::args_os().nth(1).ok_or("give a directory")?;
    let source_uri = env::var("MONGODB_URI").map_err(|_| "set MONGODB_URI")?;
    let target_uri = env::var("MONGODB_TARGET_URI").map_err(|_| "set MONGODB_TARGET_URI")?;
    let migration = Migration::new(directory, &source_uri, &target_uri);

    if env::args_os().nth(2).is_some_and(|word| word == "finish") {
        migration.finish()?;
        println!("the target equals the source, and is ready for use");
        return Ok(());
    }

    let monitor = migration.monitor();
    let worker = thread::spawn(move || migration.run());
    let mut previous_stage = Stage::Checking;
    while !worker.is_finished() {
        let stage = monitor.progress().stage;
        match stage {
            _ if stage == previous_stage => {}
            Stage::Following => println!("applying the oplog as it arrives"),
            _ => println!("{stage}"),
        }
        previous_stage = stage;
        thread::sleep(Duration::from_millis(100));
    }
    Ok(worker.join().expect("the migration panicked")?)
}
