//! The header is what cbindgen makes of the source.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_up_to_date() {
    let home = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(home.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let (mut made, file) = (Vec::new(), home.join("include/oplog_spool.h"));
    builder
        .with_src(home.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut made);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&file, &made).unwrap();
    }
    assert!(
        fs::read(file).unwrap() == made,
        "run: UPDATE_HEADER=1 cargo test"
    );
}

#[test]
fn header_has_every_figure_of_the_library() {
    use oplog_spool::{Backlog, Stats, WorkerStats, ingest::ShardStats};
    use serde_json::{Value, json};

    let header = include_str!("../include/oplog_spool.h");
    let get_fields = |name: &str| {
        let (_, rest) = header
            .split_once(&format!("typedef struct {name} {{"))
            .unwrap();
        let lines = rest.lines().take_while(|line| !line.starts_with('}'));
        String::from_iter(lines.filter(|line| line.ends_with(';') && !line.contains("//")))
    };
    let spool_fields = get_fields("OplogStats") + &get_fields("OplogSpoolDetails");
    for (figures, fields) in [
        (json!(Stats::default()), spool_fields.clone()),
        (json!(Backlog::default()), spool_fields),
        (json!(ShardStats::default()), get_fields("OplogShardStats")),
        (
            json!(WorkerStats::default()),
            get_fields("OplogWorkerStats"),
        ),
    ] {
        for (name, value) in figures.as_object().unwrap() {
            let expected = match value {
                // `oplog_spool_consumers` gives these.
                Value::Array(_) => vec![],
                Value::Object(duration) if duration.contains_key("secs") => {
                    vec![format!(" {name}_ns;")]
                }
                Value::Object(counts) => counts.keys().cloned().collect(),
                _ => vec![format!(" {name}")],
            };
            for field in expected {
                assert!(fields.contains(&field), "{field:?} is not in {fields}");
            }
        }
    }
}
