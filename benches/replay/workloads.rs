//! Workloads: the target's initial documents, and the entries to apply.

use std::time::Duration;

use fastrand::Rng;
use oplog_spool::bson::{Document, Timestamp, doc};

use crate::common;

pub struct Workload {
    pub name: &'static str,
    /// The documents of `shop.orders`.
    pub existing: Vec<Document>,
    pub indexed_fields: &'static [&'static str],
    pub entries: Vec<Vec<u8>>,
    pub round_trip: Duration,
    /// `mongorestore` takes a millisecond per entry, so it runs only on workloads with a performance goal.
    pub includes_mongorestore: bool,
}

/// `inserts` and `deletes` are percentages of the entries. The rest are updates.
#[derive(Clone, Copy)]
struct Mix {
    existing: i32,
    entries: u32,
    inserts: u32,
    deletes: u32,
    /// The percentage of updates to the hot documents. With 0, each document is updated at most once.
    hot: u32,
    padding: usize,
}

const MIXED: Mix = Mix {
    existing: 20_000,
    entries: 49_000,
    inserts: 30,
    deletes: 8,
    hot: 50,
    padding: 200,
};
const HOT_DOCUMENT_COUNT: usize = 100;

pub fn build_all() -> Vec<Workload> {
    let mixed = |name| Workload::generate(name, MIXED);
    let small = Mix {
        existing: 0,
        inserts: 100,
        padding: 0,
        ..MIXED
    };
    let distinct = Mix {
        existing: 49_000,
        inserts: 0,
        deletes: 0,
        hot: 0,
        ..MIXED
    };
    let large = Mix {
        existing: 4_000,
        entries: 10_000,
        padding: 20_000,
        ..MIXED
    };
    vec![
        Workload {
            existing: Vec::new(),
            entries: common::oplog(),
            includes_mongorestore: true,
            ..mixed("shop")
        },
        Workload {
            includes_mongorestore: true,
            ..mixed("mixed")
        },
        Workload {
            includes_mongorestore: true,
            ..Workload::generate("small-inserts", small)
        },
        Workload::generate("nothing-to-coalesce", distinct),
        Workload {
            indexed_fields: &["customer", "status", "placed"],
            ..mixed("three-indexes")
        },
        Workload::generate("20-kb-documents", large),
        Workload {
            round_trip: Duration::from_millis(5),
            ..mixed("5-ms-delay")
        },
    ]
}

impl Workload {
    fn generate(name: &'static str, mix: Mix) -> Workload {
        let mut rng = Rng::with_seed(1);
        let existing = (0..mix.existing)
            .map(|id| generate_order(id, mix.padding, &mut rng))
            .collect();
        let (mut live_ids, mut next_id) = (Vec::from_iter(0..mix.existing), mix.existing);
        rng.shuffle(&mut live_ids);
        let mut entries = Vec::new();
        for count in 1..=mix.entries {
            let choice = rng.u32(..100);
            let mut entry = if choice < mix.inserts {
                live_ids.push(next_id);
                next_id += 1;
                doc! { "op": "i", "o": generate_order(next_id - 1, mix.padding, &mut rng) }
            } else if choice < mix.inserts + mix.deletes {
                let id = live_ids.swap_remove(rng.usize(HOT_DOCUMENT_COUNT..live_ids.len()));
                doc! { "op": "d", "o": { "_id": id } }
            } else {
                let index = match mix.hot {
                    0 => count as usize - 1,
                    hot if rng.u32(..100) < hot => rng.usize(..HOT_DOCUMENT_COUNT),
                    _ => rng.usize(..live_ids.len()),
                };
                doc! { "op": "u", "o": { "$v": 2, "diff": generate_diff(&mut rng) }, "o2": { "_id": live_ids[index] } }
            };
            let ts = Timestamp {
                time: 1_700_000_000,
                increment: count,
            };
            entry.extend(doc! { "ns": "shop.orders", "ts": ts, "t": 1i64, "v": 2i64 });
            entries.push(entry.to_vec().unwrap());
        }
        Workload {
            name,
            existing,
            indexed_fields: &[],
            entries,
            round_trip: Duration::ZERO,
            includes_mongorestore: false,
        }
    }
}

fn generate_order(id: i32, padding: usize, rng: &mut Rng) -> Document {
    if padding == 0 {
        return doc! { "_id": id, "customer": rng.i32(..) };
    }
    let note: String = (0..padding).map(|_| rng.lowercase()).collect();
    doc! {
        "_id": id,
        "customer": rng.i32(..),
        "status": 0,
        "placed": rng.i64(..),
        "version": 0,
        "lines": [generate_line(rng), generate_line(rng), generate_line(rng)],
        "note": note,
    }
}

fn generate_line(rng: &mut Rng) -> Document {
    doc! { "item": rng.i32(..), "count": rng.i32(1..9) }
}

fn generate_diff(rng: &mut Rng) -> Document {
    let version = rng.i32(..);
    match rng.u32(..3) {
        0 => doc! { "u": { "status": rng.i32(0..5), "version": version } },
        1 => {
            doc! { "u": { "version": version }, "slines": { "a": true, "s1": { "u": { "count": rng.i32(1..9) } } } }
        }
        _ => doc! { "slines": { "a": true, "u3": generate_line(rng) } },
    }
}
