//! A seeded workload of writes and DDL. Its invariant is that the account balances sum to zero.

use fastrand::Rng;
use oplog_spool::bson::{Bson, DateTime, Document, doc};

use crate::migrate::support::try_command;
use crate::server::{Server, block_on};

const ACCOUNTS: i32 = 20;

pub struct Workload<'a> {
    pub source: &'a Server,
    rng: Rng,
    next_id: i32,
    /// Must be false during a dump, which cannot follow the rename of an existing collection.
    pub renames_old_collections: bool,
}

impl<'a> Workload<'a> {
    pub fn start(source: &'a Server, seed: u64) -> Workload<'a> {
        let workload = Workload {
            source,
            rng: Rng::with_seed(seed),
            next_id: 0,
            renames_old_collections: true,
        };
        let accounts: Vec<_> = (0..ACCOUNTS)
            .map(|id| doc! { "_id": id, "seat": id, "balance": 0, "log": [] })
            .collect();
        workload.run_command(doc! { "insert": "accounts", "documents": accounts });
        workload.run_command(doc! { "createIndexes": "accounts", "indexes": [{ "key": { "seat": 1 }, "name": "seat", "unique": true }] });
        workload.run_command(doc! { "create": "recent", "capped": true, "size": 4096, "max": 7 });
        workload.run_command(doc! { "create": "readings", "timeseries": { "timeField": "at", "metaField": "probe" } });
        workload.run_command(doc! { "create": "left" });
        workload
    }

    fn run_command(&self, command: Document) {
        self.source.run_command("shop", command);
    }

    pub fn step(&mut self) {
        self.next_id += 1;
        let (id, rng) = (self.next_id, &mut self.rng);
        let (first_id, second_id) = (rng.i32(0..ACCOUNTS / 2), rng.i32(ACCOUNTS / 2..ACCOUNTS));
        let (collection, old_id) = (["left", "right"][rng.usize(..2)], rng.i32(0..=id));
        match rng.u8(..40) {
            0..=9 => self.transfer_and_swap(first_id, second_id, id),
            10..=15 => self.run_command(doc! { "insert": collection, "documents": [{ "_id": id, "n": first_id }, { "_id": -id }] }),
            16..=19 => self.run_command(doc! { "update": collection, "updates": [{ "q": { "n": first_id }, "u": { "$inc": { "a.b": 1 } }, "multi": true }] }),
            20..=21 => self.run_command(doc! { "delete": collection, "deletes": [{ "q": { "_id": { "$gte": old_id } }, "limit": 1 }] }),
            22..=26 => self.run_command(doc! { "insert": "recent", "documents": [{ "_id": -id }] }),
            27..=32 => {
                let at = DateTime::from_millis(1_700_000_000_000 + i64::from(id) * 1000);
                self.run_command(doc! { "insert": "readings", "documents": [{ "at": at, "probe": first_id % 2, "value": second_id }] });
            }
            33 => self.run_command(doc! { "createIndexes": collection, "indexes": [{ "key": { "n": 1 }, "name": "n" }] }),
            34 => try_command(self.source, "shop", doc! { "dropIndexes": collection, "index": "n" }),
            35 if self.renames_old_collections => {
                try_command(self.source, "admin", doc! { "renameCollection": "shop.left", "to": "shop.right", "dropTarget": true });
            }
            36 => self.run_command(doc! { "aggregate": "accounts", "pipeline": [{ "$project": { "seat": 1 } }, { "$out": "seats" }], "cursor": {} }),
            37 => try_command(self.source, "shop", doc! { "collMod": collection, "validator": { "_id": { "$ne": format!("{id}") } } }),
            38 => {
                try_command(self.source, "shop", doc! { "drop": "view" });
                self.run_command(doc! { "create": "view", "viewOn": collection, "pipeline": [{ "$limit": id }] });
            }
            _ => try_command(self.source, "shop", doc! { "drop": collection }),
        }
    }

    /// Also swaps the accounts' unique `seat` values, through a temporary value.
    fn transfer_and_swap(&self, first_id: i32, second_id: i32, amount: i32) {
        let accounts = self.source.collection("accounts");
        block_on(async {
            let mut session = self.source.client().start_session().await?;
            session.start_transaction().await?;
            let mut seat = -1;
            for (id, change) in [(first_id, amount), (second_id, -amount), (first_id, 0)] {
                let log = doc! { "$each": [amount], "$slice": -30 };
                let update = doc! { "$inc": { "balance": change }, "$set": { "seat": seat }, "$push": { "log": log } };
                let before = accounts.find_one_and_update(doc! { "_id": id }, update);
                seat = before.session(&mut session).await?.unwrap().get_i32("seat").unwrap();
            }
            session.commit_transaction().await
        })
        .unwrap();
    }
}

/// Returns the sum of the balances and the account count from one snapshot, or `None` if an
/// election or DDL fails the read.
pub fn sum_balances(server: &Server) -> Option<(i32, usize)> {
    let find = doc! { "find": "accounts", "readConcern": { "level": "snapshot" } };
    let reply = block_on(server.client().database("shop").run_command(find)).ok()?;
    let accounts = reply
        .get_document("cursor")
        .unwrap()
        .get_array("firstBatch")
        .unwrap();
    let balance = |account: &Bson| account.as_document().unwrap().get_i32("balance").unwrap();
    Some((accounts.iter().map(balance).sum(), accounts.len()))
}
