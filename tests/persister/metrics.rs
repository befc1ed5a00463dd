//! The Prometheus series of spools and persisters.

use oplog_spool::persister::PersisterOptions;
use oplog_spool::prometheus::{Registry, TextEncoder};
use oplog_spool::{Error, Spool};

use crate::common::*;
use crate::host::*;

const LABELS: &str = r#"{name="rs0",stage="incr"}"#;

fn scrape(registry: &Registry) -> String {
    TextEncoder::new()
        .encode_to_string(&registry.gather())
        .unwrap()
}

#[track_caller]
fn value(registry: &Registry, series: &str) -> f64 {
    let text = scrape(registry);
    let values = text.lines().filter_map(|line| line.strip_prefix(series));
    match values.collect::<Vec<_>>()[..] {
        [value] => value.trim().parse().unwrap(),
        _ => panic!("not exactly one {series} in:\n{text}"),
    }
}

fn figures<const N: usize>(registry: &Registry, names: [&str; N]) -> [u64; N] {
    names.map(|name| value(registry, &format!("spool_{name}{LABELS}")) as u64)
}

fn registered(registry: &Registry, count: u64) -> (Scratch, Spool) {
    let (scratch, spool) = Scratch::spool(&manual_sync(), count);
    spool.register_metrics(registry, "rs0", "incr").unwrap();
    (scratch, spool)
}

#[test]
fn a_spool_reports_its_positions_totals_and_errors() {
    let registry = Registry::new();
    let (_scratch, spool) = registered(&registry, 7);
    spool.read_batch(4).unwrap();
    spool.advance(2).unwrap();
    spool.put(b"not BSON").unwrap_err();
    let names = [
        "depth",
        "write_seq",
        "read_seq",
        "write_total",
        "read_total",
        "disk_bytes",
    ];
    assert_eq!(
        figures(&registry, names),
        [5, 7, 3, 7, 4, spool.stats().disk_bytes]
    );
    for (op, count) in [("put", 1.0), ("read", 0.0), ("advance", 0.0), ("sync", 0.0)] {
        let series = format!(r#"spool_errors_total{{name="rs0",op="{op}",stage="incr"}}"#);
        assert_eq!(value(&registry, &series), count);
    }
    assert_says(scrape(&registry), "# TYPE spool_write_total counter");
    assert_says(scrape(&registry), "# TYPE spool_depth gauge");
}

#[test]
fn a_sync_shows_in_the_series() {
    let registry = Registry::new();
    let (_scratch, spool) = registered(&registry, 7);
    assert_eq!(
        figures(&registry, ["unsynced_records", "syncs_total"]),
        [7, 0]
    );
    spool.sync().unwrap();
    assert_eq!(
        figures(&registry, ["unsynced_records", "syncs_total"]),
        [0, 1]
    );
    assert!(value(&registry, &format!("spool_sync_seconds_total{LABELS}")) > 0.0);
}

#[test]
fn labels_that_run_together_or_need_escaping_stay_apart() {
    let registry = Registry::new();
    let labels = [
        ("a1", "1"),
        ("a", "11"),
        ("a11", ""),
        ("1", "a1"),
        ("a\"} 9\n", "1"),
    ];
    let spools = [0, 1, 2, 3, 4].map(|count| Scratch::spool(&manual_sync(), count));
    for ((_, spool), (name, stage)) in spools.iter().zip(labels) {
        spool.register_metrics(&registry, name, stage).unwrap();
    }
    for (depth, (name, stage)) in labels.into_iter().enumerate() {
        let series = match stage {
            "" => format!("spool_depth{{name={name:?}}}"),
            _ => format!("spool_depth{{name={name:?},stage={stage:?}}}"),
        };
        assert_eq!(value(&registry, &series), depth as f64);
    }
}

#[test]
fn many_labels_share_a_registry_and_leave_nothing() {
    let registry = Registry::new();
    let (_scratch, spool) = Scratch::spool(&manual_sync(), 0);
    for shard in 0..1000 {
        spool
            .register_metrics(
                &registry,
                &format!("rs{}", shard / 10),
                &format!("{}", shard % 10),
            )
            .unwrap();
    }
    assert_eq!(scrape(&registry).matches("spool_depth{").count(), 1000);
    drop(spool);
    assert_eq!(scrape(&registry), "");
}

#[test]
fn labels_in_use_are_refused_and_their_owner_keeps_them() {
    let registry = Registry::new();
    let _owner = registered(&registry, 3);
    let (_scratch, other) = Scratch::spool(&manual_sync(), 1);
    assert_matches!(
        other.register_metrics(&registry, "rs0", "incr"),
        Err(Error::Metrics { .. })
    );
    other.close().unwrap();
    assert_eq!(figures(&registry, ["depth"]), [3]);
}

#[test]
fn a_closed_or_deleted_spool_leaves_no_series_and_can_register_again() {
    let registry = Registry::new();
    let (scratch, spool) = registered(&registry, 3);
    spool.close().unwrap();
    assert_eq!(scrape(&registry), "");
    assert_matches!(
        spool.register_metrics(&registry, "rs0", "incr"),
        Err(Error::Closed)
    );

    let spool = scratch.open(&manual_sync());
    spool.register_metrics(&registry, "rs0", "incr").unwrap();
    assert_eq!(figures(&registry, ["depth", "write_total"]), [3, 0]);
    spool.delete().unwrap();
    assert_eq!(scrape(&registry), "");
}

#[test]
fn a_persisters_series_span_its_stages_each_of_which_syncs() {
    let (scratch, registry) = (Scratch::new(), Registry::new());
    let persister = scratch.persister_with(PersisterOptions::new().spool(manual_sync()));
    persister
        .register_metrics(&registry, "rs0", "incr")
        .unwrap();
    let counts = || {
        figures(
            &registry,
            ["depth", "write_total", "read_total", "unsynced_records"],
        )
    };
    persister.inject_batch(&records(1..4)).unwrap();
    assert_eq!(counts(), [3, 3, 0, 3]);
    persister.start_disk_apply().unwrap();
    persister.inject(&record(4)).unwrap();
    assert_eq!(counts(), [4, 4, 0, 1]);
    assert_drains(&persister, 1..5);
    assert_eq!(counts(), [4, 4, 4, 0]);
    persister.acknowledge(ts(4)).unwrap();
    assert_eq!(counts(), [0, 4, 4, 0]);
    assert_eq!(figures(&registry, ["disk_bytes"]), [0]);
}

#[test]
fn a_closed_or_dropped_persister_leaves_no_series_and_can_register_again() {
    let (scratch, registry) = (Scratch::new(), Registry::new());
    for closes in [true, false, true] {
        let persister = scratch.persister();
        persister
            .register_metrics(&registry, "rs0", "incr")
            .unwrap();
        assert_eq!(figures(&registry, ["depth"]), [0]);
        match closes {
            true => persister.close().unwrap(),
            false => drop(persister),
        }
        assert_eq!(scrape(&registry), "");
    }
}
