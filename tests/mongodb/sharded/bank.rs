//! A workload of transfers between accounts on different shards, whose total never changes.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use mongodb::Collection;
use mongodb::options::ReadConcern;
use oplog_spool::bson::{Document, doc};

use crate::cluster::TestCluster;
use crate::migrate::support::{insert_documents, read_cursor, run_with_writer};
use crate::server::{Server, block_on};

pub const ACCOUNTS: &str = "bank.accounts";
const ACCOUNT_COUNT: i32 = 120;
const INITIAL_BALANCE: i32 = 100;
/// The shard key `k` is below this, in four chunks.
const KEY_LIMIT: i32 = 100;

fn get_accounts(server: &Server) -> Collection<Document> {
    server.client().database("bank").collection("accounts")
}

pub fn create_accounts(cluster: &TestCluster) {
    cluster.retry_command(doc! { "enableSharding": "bank", "primaryShard": "a" });
    cluster.retry_command(doc! { "shardCollection": ACCOUNTS, "key": { "k": 1 } });
    let build_account = |id| doc! { "_id": id, "k": id % KEY_LIMIT, "balance": INITIAL_BALANCE };
    insert_documents(
        &cluster.router,
        ACCOUNTS,
        (0..ACCOUNT_COUNT).map(build_account),
    );
    for (bound, shard) in [(25, "b"), (50, "a"), (75, "b")] {
        cluster.split_and_move(ACCOUNTS, doc! { "k": bound }, shard);
    }
}

/// A transaction that transfers an amount, and sometimes changes an account's shard key.
async fn run_transfer(router: &Server, rng: &mut Rng) -> mongodb::error::Result<()> {
    let (accounts, mut session) = (get_accounts(router), router.client().start_session().await?);
    session
        .start_transaction()
        .read_concern(ReadConcern::snapshot())
        .await?;
    let amount = rng.i32(1..10);
    for change in [amount, -amount] {
        let find = accounts.find_one(doc! { "_id": rng.i32(0..ACCOUNT_COUNT) });
        let account = find.session(&mut session).await?.unwrap();
        let mut update = doc! { "$inc": { "balance": change } };
        if rng.u8(..4) == 0 {
            update.insert("$set", doc! { "k": rng.i32(0..KEY_LIMIT) });
        }
        let filter = doc! { "_id": account.get("_id"), "k": account.get("k") };
        let result = accounts
            .update_one(filter, update)
            .session(&mut session)
            .await?;
        assert_eq!(result.matched_count, 1);
    }
    match rng.u8(..10) {
        0 => session.abort_transaction().await,
        _ => session.commit_transaction().await,
    }
}

/// Runs `action` under transfers and shard-key updates, and asserts that some were committed.
pub fn run_with_transfers<T>(router: &Server, action: impl FnOnce() -> T) -> T {
    let (mut rng, mut success_count) = (Rng::with_seed(1), 0);
    let transfer = || {
        // Chunk migrations, DDL and elections abort transactions.
        success_count += u32::from(block_on(run_transfer(router, &mut rng)).is_ok());
        thread::sleep(Duration::from_millis(20));
    };
    let result = run_with_writer(transfer, action);
    assert!(success_count > 0);
    result
}

/// Runs `action` while chunks move between `shards`, and asserts that some did.
pub fn run_with_chunk_moves<T>(router: &Server, shards: &[&str], action: impl FnOnce() -> T) -> T {
    let (mut rng, mut success_count) = (Rng::with_seed(2), 0);
    let move_chunk = || {
        let (key, shard) = (
            doc! { "k": rng.i32(0..KEY_LIMIT) },
            shards[rng.usize(..shards.len())],
        );
        let result =
            router.try_admin_command(doc! { "moveChunk": ACCOUNTS, "find": key, "to": shard });
        success_count += u32::from(result.is_ok());
        thread::sleep(Duration::from_millis(200));
    };
    let result = run_with_writer(move_chunk, action);
    assert!(success_count > 0);
    result
}

/// Asserts that one snapshot of `server` has every account once, and the initial total.
#[track_caller]
pub fn assert_total_is_unchanged(server: &Server) {
    // On MongoDB 8.0.23, a `$group` outside a transaction can miss part of a committing transaction.
    let find =
        doc! { "find": "accounts", "batchSize": 1000, "readConcern": { "level": "snapshot" } };
    let (mut ids, mut total) = (Vec::new(), 0);
    for account in read_cursor(server, "bank", find) {
        ids.push(account.get_i32("_id").unwrap());
        total += account.get_i32("balance").unwrap();
    }
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(0..ACCOUNT_COUNT));
    assert_eq!(total, ACCOUNT_COUNT * INITIAL_BALANCE);
}

/// Runs `action` while another thread checks the total on `target`.
pub fn run_with_reader<T>(target: &Server, action: impl FnOnce() -> T) -> T {
    let check_total = || {
        assert_total_is_unchanged(target);
        thread::sleep(Duration::from_millis(10));
    };
    run_with_writer(check_total, action)
}
