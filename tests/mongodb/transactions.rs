//! Open and prepared transactions. Outside a sharded cluster, preparing needs test commands.

use mongodb::ClientSession;
use mongodb::error::Result;
use oplog_spool::bson::{Document, Timestamp, doc};

use crate::server::Server;

pub async fn open_transaction(source: &Server, id: &str) -> Result<ClientSession> {
    let mut session = source.client().start_session().await?;
    session.start_transaction().await?;
    let ledger = source.collection("ledger");
    ledger
        .insert_one(doc! { "_id": id })
        .session(&mut session)
        .await?;
    Ok(session)
}

async fn run_in_transaction(
    session: &mut ClientSession,
    mut command: Document,
) -> Result<Document> {
    command.insert("writeConcern", doc! { "w": "majority" });
    let admin = session.client().database("admin");
    admin.run_command(command).session(session).await
}

pub async fn prepare_transaction(session: &mut ClientSession) -> Result<Timestamp> {
    let reply = run_in_transaction(session, doc! { "prepareTransaction": 1 }).await?;
    Ok(reply.get_timestamp("prepareTimestamp").unwrap())
}

pub async fn commit_prepared(session: &mut ClientSession, ts: Timestamp) -> Result<Document> {
    run_in_transaction(
        session,
        doc! { "commitTransaction": 1, "commitTimestamp": ts },
    )
    .await
}
