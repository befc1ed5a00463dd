//! An HTTP service on `oplog_spool::ingest`. `docs/audit-server.md` describes it.

mod args;
mod checkpoints;
mod conflicts;
mod connections;
mod failure;
mod http;
mod logging;
mod message;
mod metrics;
mod nats;
mod ndjson;
mod shutdown;
mod sink;
mod stream;
mod subjects;
mod tls;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_nats::Client;
use clap::Parser;
use hyper_util::server::graceful::GracefulShutdown;
use oplog_spool::ingest::Ingest;
use tokio::net::TcpSocket;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::args::Args;
use crate::conflicts::{Monitor, Tracker};
use crate::connections::Connections;
use crate::metrics::{Counters, Metrics};
use crate::shutdown::MonitorHandle;
use crate::sink::JetStreamSink;
use crate::tokens::Tokens;

/// How many clients the system keeps waiting while the server is at its cap.
const BACKLOG: u32 = 4096;

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    logging::install_subscriber();

    let tokens = args.tokens_file.as_deref().map(Tokens::load).transpose()?;
    let tls = match (&args.tls_cert, &args.tls_key) {
        (Some(certificate_path), Some(key_path)) => {
            Some(tls::create_acceptor(certificate_path, key_path)?)
        }
        _ => None,
    };
    let connected = Arc::new(Notify::new());
    let client = nats::connect(&args.nats, connected.clone()).await?;
    let listen = || {
        let socket = if args.listen.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        socket.bind(args.listen)?;
        socket.listen(BACKLOG)
    };
    let listener = listen().with_context(|| format!("cannot listen on {}", args.listen))?;
    let counters = Counters::new()?;
    let (ingest, monitor) = match &client {
        Some(client) => open_with_sink(&args, client, &counters)?,
        None => (args.ingest_options().open(&args.dir)?, None),
    };
    tokio::spawn(ask_after_each_connection(ingest.clone(), connected));

    let metrics = Metrics::new(&ingest, &counters, client.clone())?;
    let connections = Connections {
        listener,
        router: http::create_router(ingest.clone(), &args, metrics, tokens, client.clone()),
        instance: ingest.instance().to_string().try_into()?,
        tls,
        cap: connections::cap(ingest.stats().len())?,
        timeout: Duration::from_secs(args.request_seconds.into()),
    };
    let open = serve_until_signal(connections, &ingest).await?;
    let budget = Duration::from_secs(args.shutdown_seconds.into());
    shutdown::shut_down(open, ingest, client, monitor, budget).await
}

fn open_with_sink(
    args: &Args,
    client: &Client,
    counters: &Counters,
) -> Result<(Ingest, Option<MonitorHandle>)> {
    let tracker = (!args.no_conflict_detection).then(|| Arc::new(Tracker::load(&args.dir)));
    let sink = JetStreamSink::new(
        client.clone(),
        args.get_subjects(),
        args.dir.clone(),
        tracker.clone(),
        counters.duplicates.clone(),
    );
    let ingest = args
        .ingest_options()
        .open_with_async_sink(&args.dir, sink, tokio::spawn)?;
    if args.no_conflict_detection {
        Tracker::discard_watermarks(&args.dir);
    }
    let monitor = tracker.map(|tracker| {
        MonitorHandle::spawn(Monitor::new(
            client.clone(),
            ingest.clone(),
            args.dir.clone(),
            args.get_subjects(),
            tracker,
            counters,
        ))
    });
    Ok((ingest, monitor))
}

/// NATS may have come back without the last messages that it acknowledged.
async fn ask_after_each_connection(ingest: Ingest, connected: Arc<Notify>) {
    loop {
        connected.notified().await;
        ingest.ask_sink_again();
    }
}

/// Returns the connections that are still open.
async fn serve_until_signal(connections: Connections, ingest: &Ingest) -> Result<GracefulShutdown> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (address, max_connections) = (connections.listener.local_addr()?, connections.cap);
    let scheme = if connections.tls.is_some() {
        "https"
    } else {
        "http"
    };
    tracing::info!(instance = %ingest.instance(), max_connections, "listening on {scheme}://{address}");
    let open = GracefulShutdown::new();
    tokio::select! {
        failed = connections.accept(&open) => failed?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(open)
}
