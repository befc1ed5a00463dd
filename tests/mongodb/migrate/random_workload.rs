//! A seeded workload of all kinds of writes and DDL, on a small set of reused namespaces.

use fastrand::Rng;
use oplog_spool::bson::{Bson, Document, doc};

use super::support::{build_measurements, read_cursor, try_command};
use crate::server::Server;

const DATABASES: [&str; 2] = ["east", "west"];
const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
const FIELDS: [&str; 4] = ["p", "q", "r", "s"];

pub struct RandomWorkload<'a> {
    source: &'a Server,
    rng: Rng,
    step_count: i64,
    has_collations: bool,
}

impl<'a> RandomWorkload<'a> {
    pub fn new(source: &'a Server, seed: u64) -> RandomWorkload<'a> {
        RandomWorkload {
            source,
            rng: Rng::with_seed(seed),
            step_count: 0,
            // The test builds before 8.0 have a different ICU version than MongoDB's official builds.
            has_collations: source
                .run_admin_command(doc! { "buildInfo": 1 })
                .get_str("version")
                .unwrap()
                >= "8",
        }
    }

    fn pick_name(&mut self, names: &[&'static str]) -> &'static str {
        names[self.rng.usize(..names.len())]
    }

    /// Some values differ only in numeric type or case, and so can identify the same document.
    fn generate_id(&mut self) -> Bson {
        let n = self.rng.i32(0..60);
        match self.rng.u8(..8) {
            0 => f64::from(n).into(),
            1 => format!("k{n}").into(),
            2 => format!("K{n}").into(),
            3 => doc! { "n": n }.into(),
            _ => n.into(),
        }
    }

    /// Runs one random command. Many are invalid in the current state, and their errors are ignored.
    pub fn step(&mut self) {
        self.step_count += 1;
        let (database, name) = (self.pick_name(&DATABASES), self.pick_name(&NAMES));
        let command = if self.rng.u8(..10) == 0 {
            self.generate_ddl(database, name)
        } else {
            self.generate_write(name)
        };
        // MongoDB 5.0 and 8.0 crash when a view is given some options of a collection.
        if command.contains_key("collMod")
            && !command.contains_key("viewOn")
            && self.is_view(database, name)
        {
            return;
        }
        let is_rename = command.contains_key("renameCollection");
        try_command(
            self.source,
            if is_rename { "admin" } else { database },
            command,
        );
    }

    fn is_view(&self, database: &str, name: &str) -> bool {
        let list = doc! { "listCollections": 1, "filter": { "name": name, "type": "view" } };
        !read_cursor(self.source, database, list).is_empty()
    }

    #[rustfmt::skip]
    fn generate_write(&mut self, name: &str) -> Document {
        let (field, n) = (self.pick_name(&FIELDS), self.rng.i32(0..200));
        let change = match self.rng.u8(..12) {
            0..=3 => {
                let mut documents = build_measurements(self.step_count * 8..self.step_count * 8 + 8);
                for document in &mut documents {
                    document.extend(doc! { "_id": self.generate_id(), field: self.rng.i32(0..200) });
                }
                return doc! { "insert": name, "documents": documents, "ordered": false, "bypassDocumentValidation": true };
            }
            4 => return doc! { "delete": name, "deletes": [{ "q": { "_id": self.generate_id() }, "limit": 0 }] },
            5 => return doc! { "update": name, "updates": [{ "q": { "_id": self.generate_id() }, "u": { field: n } }] },
            6 => doc! { "$unset": { field: 1 } },
            7 => doc! { "$set": { field: { "x": n } } },
            8 => doc! { "$set": { format!("{field}.y"): n } },
            9 => doc! { "$push": { "list": { "$each": [n], "$slice": -3 } } },
            _ => doc! { "$set": { field: n } },
        };
        let query = if self.rng.bool() { doc! { "m": n % 3 } } else { doc! { "_id": self.generate_id() } };
        doc! { "update": name, "updates": [{ "q": query, "u": change, "multi": true }] }
    }

    #[rustfmt::skip]
    fn generate_ddl(&mut self, database: &str, name: &str) -> Document {
        let (other, field, n) = (self.pick_name(&NAMES), self.pick_name(&FIELDS), self.rng.i32(3..40));
        let series = doc! { "timeField": "at", "metaField": "m" };
        let rename = |to: String, drop_target: bool| doc! { "renameCollection": format!("{database}.{name}"), "to": to, "dropTarget": drop_target };
        match self.rng.u8(..40) {
            0..=5 => rename(format!("{database}.{other}"), self.rng.u8(..3) == 0),
            6 => rename(format!("{}.{other}", self.pick_name(&DATABASES)), true),
            7..=8 => doc! { "aggregate": name, "pipeline": [{ "$out": other }], "cursor": {} },
            9 => doc! { "aggregate": name, "pipeline": [{ "$out": { "db": database, "coll": other, "timeseries": series } }], "cursor": {} },
            10..=13 => doc! { "drop": name },
            14..=15 => doc! { "create": name, "capped": true, "size": 4096, "max": n },
            16..=17 => doc! { "create": name, "timeseries": series, "expireAfterSeconds": n },
            18 if self.has_collations => doc! { "create": name, "collation": { "locale": "en", "strength": 2 } },
            19 => doc! { "create": name, "clusteredIndex": { "key": { "_id": 1 }, "unique": true } },
            20 => doc! { "create": name, "viewOn": other, "pipeline": [{ "$limit": n }] },
            21 => doc! { "convertToCapped": name, "size": 2048 },
            22..=25 => doc! { "createIndexes": name, "indexes": [{ "key": { field: 1 }, "name": field, "unique": self.rng.bool(), "sparse": true }] },
            26 => doc! { "createIndexes": name, "indexes": [{ "key": { "at": 1 }, "name": "at", "expireAfterSeconds": n }] },
            27..=29 => doc! { "dropIndexes": name, "index": field },
            30 => doc! { "collMod": name, "index": { "name": field, "hidden": self.rng.bool() } },
            31 => doc! { "collMod": name, "index": { "name": "at", "expireAfterSeconds": n } },
            32 => doc! { "collMod": name, "validator": { field: { "$ne": n } }, "validationLevel": "moderate" },
            33 => doc! { "collMod": name, "validator": {} },
            34 => doc! { "collMod": name, "cappedMax": n - 3, "cappedSize": n * 256 },
            35 => doc! { "collMod": name, "timeseries": { "granularity": self.pick_name(&["minutes", "hours"]) } },
            36 => doc! { "collMod": name, "expireAfterSeconds": n },
            37 => doc! { "collMod": name, "changeStreamPreAndPostImages": { "enabled": self.rng.bool() } },
            38 => doc! { "collMod": name, "viewOn": other, "pipeline": [] },
            _ if self.rng.u8(..4) == 0 => doc! { "dropDatabase": 1 },
            _ => doc! { "dropIndexes": name, "index": "*" },
        }
    }
}
