//! Renaming, reversing and aborting a migration of many collections, and the accuracy of its rate limit.

use std::time::Duration;

use oplog_spool::bson::doc;

use crate::measure::{print_median, time_command};
use crate::process::BINARY;
use crate::server::{Server, format_direct_uri};
use crate::{
    build_command, common, create_ttl_index, delay, get_db_hash, read_setting, start_empty_server,
    start_filled_source, time_sync,
};

const ROUND_TRIP: Duration = Duration::from_millis(20);

fn add_latency(server: &Server) -> String {
    format_direct_uri(delay::start_proxy(server.address(), ROUND_TRIP))
}

/// Both servers are `ROUND_TRIP` away.
pub fn time_operations() {
    let source = start_filled_source(1000, 100);
    (0..100).for_each(|index| create_ttl_index(&source, &format!("orders{index}")));
    let labels = [
        "sync",
        "sync with a rename",
        "abort and drop",
        "cutover",
        "reversal",
        "cutback",
    ];
    let mut times = labels.map(|_| Vec::new());
    for _ in 0..read_setting("ROUNDS", 3) {
        let target = start_empty_server();
        let uris = [add_latency(&source), add_latency(&target)];
        let uris = uris.each_ref().map(String::as_str);
        let run = |options: &[&str], dir: &tempfile::TempDir| {
            let arguments = [&["migrate", "move"], options].concat();
            time_command(&mut build_command(BINARY, &arguments, uris, dir.path()))
        };
        let dir = common::scratch();
        let (_renaming, rename_time) =
            time_sync(BINARY, &["--rename", "shop=store"], uris, dir.path());
        let abort_time = run(&["--abort", "--drop-collections"], &dir);

        let dir = common::scratch();
        let (_syncing, sync_time) = time_sync(BINARY, &[], uris, dir.path());
        let cutover_time = run(&["--until", "now"], &dir);
        let update = doc! { "q": {}, "u": { "$inc": { "visits": 1 } }, "multi": true };
        target.run_command("shop", doc! { "update": "orders0", "updates": [update] });
        let (_reversing, reversal_time) = time_sync(BINARY, &["--reverse"], uris, dir.path());
        let cutback_time = run(&["--reverse", "--until", "now"], &dir);
        assert_eq!(get_db_hash(&source), get_db_hash(&target));
        let [sync_time, rename_time, reversal_time] =
            [sync_time, rename_time, reversal_time].map(|it| it.as_secs_f64());
        let round = [
            sync_time,
            rename_time,
            abort_time,
            cutover_time,
            reversal_time,
            cutback_time,
        ];
        println!("{round:.2?}");
        for (times, time) in times.iter_mut().zip(round) {
            times.push(time);
        }
    }
    for (label, times) in labels.iter().zip(times) {
        print_median(&format!("1,000 collections and 20 ms: {label}, s"), times);
    }
}

/// The copy and the verification each read all the documents.
pub fn measure_limited_rate() {
    const MEGABYTES: usize = 100;
    let source = start_filled_source(4, MEGABYTES);
    let measure = |_| {
        let (target, dir) = (start_empty_server(), common::scratch());
        let (_running, time) = time_sync(
            BINARY,
            &["--max-copy-rate", "10MB"],
            [&source.uri(), &target.uri()],
            dir.path(),
        );
        2.0 * MEGABYTES as f64 / time.as_secs_f64()
    };
    print_median(
        "MB/s under a limit of 10",
        (0..read_setting("ROUNDS", 3)).map(measure).collect(),
    );
}
