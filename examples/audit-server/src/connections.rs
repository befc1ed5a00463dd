//! Accepting connections: never so many that the shards run out of descriptors, nor any for long
//! that does not get on with its request.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Router;
use axum::http::HeaderValue;
use futures_util::TryFutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time;
use tokio_rustls::TlsAcceptor;

use crate::http::INSTANCE_HEADER;

/// What a shard can have open at once, with its dead letters, and what the rest of the process has.
const FILES_PER_SHARD: u64 = 16;
const OTHER_FILES: u64 = 32;
const MOST_CONNECTIONS: u64 = 100_000;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// How many connections the limit on open files leaves room for.
pub fn cap(shards: usize) -> Result<usize> {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let reserved = OTHER_FILES + FILES_PER_SHARD * shards as u64;
    ensure!(
        limit > reserved,
        "{shards} shards need {reserved} open files before any connection, and the limit is {limit}: raise it with ulimit -n"
    );
    Ok(MOST_CONNECTIONS.min(limit - reserved) as usize)
}

pub struct Connections {
    pub listener: TcpListener,
    pub router: Router,
    /// The value of the header that names this instance in each reply.
    pub instance: HeaderValue,
    pub tls: Option<TlsAcceptor>,
    pub cap: usize,
    pub timeout: Duration,
}

impl Connections {
    /// Serves until it is dropped. Clients past the cap wait in the system's queue, unaccepted.
    pub async fn accept(self, open: &GracefulShutdown) -> Result<()> {
        let (places, mut http) = (Arc::new(Semaphore::new(self.cap)), http1::Builder::new());
        // This also ends a connection that stays idle between requests.
        http.timer(TokioTimer::new())
            .header_read_timeout(self.timeout);
        loop {
            let place = places.clone().acquire_owned().await?;
            let stream = match self.listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    time::sleep(ACCEPT_RETRY).await;
                    continue;
                }
            };
            limit_unread_replies(&stream, self.timeout);
            let router = TowerToHyperService::new(self.router.clone());
            let instance = self.instance.clone();
            let service = service_fn(move |request| {
                let instance = instance.clone();
                router.call(request).map_ok(|mut response| {
                    response.headers_mut().insert(INSTANCE_HEADER, instance);
                    response
                })
            });
            let (http, watcher, tls, timeout) =
                (http.clone(), open.watcher(), self.tls.clone(), self.timeout);
            tokio::spawn(async move {
                // A failure concerns that client alone.
                let _ = match tls {
                    None => {
                        watcher
                            .watch(http.serve_connection(TokioIo::new(stream), service))
                            .await
                    }
                    Some(acceptor) => match time::timeout(timeout, acceptor.accept(stream)).await {
                        Ok(Ok(stream)) => {
                            watcher
                                .watch(http.serve_connection(TokioIo::new(stream), service))
                                .await
                        }
                        _ => Ok(()),
                    },
                };
                drop(place);
            });
        }
    }
}

/// Has the system end a connection whose client does not take its replies.
#[cfg(target_os = "linux")]
fn limit_unread_replies(stream: &TcpStream, timeout: Duration) {
    let millis = timeout.as_millis().try_into().unwrap_or(u32::MAX);
    let _ = rustix::net::sockopt::set_tcp_user_timeout(stream, millis);
}

#[cfg(not(target_os = "linux"))]
fn limit_unread_replies(_: &TcpStream, _: Duration) {}
