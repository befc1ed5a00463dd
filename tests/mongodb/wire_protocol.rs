//! Test doubles for MongoDB's wire protocol, on loopback: a fault-injecting proxy and a mock server.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use oplog_spool::bson::{Document, doc};

const OP_MSG: i32 = 2013;

/// Calls `serve` on a new thread for each connection, until the process exits.
fn spawn_listener(
    serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, serve) = (listener.local_addr().unwrap(), Arc::new(serve));
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(client));
        }
    });
    address
}

fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut message = length.to_vec();
    message.resize(u32::from_le_bytes(length) as usize, 0);
    stream.read_exact(&mut message[4..])?;
    Ok(message)
}

/// Proxies to `server`. A request that contains `command` is dropped if `should_forward` returns
/// false, and the connection stays open.
pub fn start_proxy(
    server: String,
    command: &'static str,
    should_forward: impl Fn() -> bool + Send + Sync + 'static,
) -> SocketAddr {
    start_rewriting_proxy(server, move |request| {
        let is_other = memchr::memmem::find(&request, command.as_bytes()).is_none();
        (is_other || should_forward()).then_some(request)
    })
}

/// Sends `server` whatever `rewrite` returns for each request.
pub fn start_rewriting_proxy(
    server: String,
    rewrite: impl Fn(Vec<u8>) -> Option<Vec<u8>> + Send + Sync + 'static,
) -> SocketAddr {
    spawn_listener(move |mut client| {
        let mut server = TcpStream::connect(&server)?;
        let (mut replies, mut client_writer) = (server.try_clone()?, client.try_clone()?);
        thread::spawn(move || io::copy(&mut replies, &mut client_writer));
        while let Ok(request) = read_message(&mut client) {
            if let Some(request) = rewrite(request) {
                server.write_all(&request)?;
            }
        }
        server.shutdown(Shutdown::Both)
    })
}

/// A server that answers every request with `hello`.
pub fn start_mock_server(mut hello: Document) -> SocketAddr {
    hello.extend(doc! {
        "ok": 1.0,
        "maxBsonObjectSize": 16 << 20,
        "maxMessageSizeBytes": 48_000_000,
        "maxWriteBatchSize": 100_000,
    });
    let hello = hello.to_vec().unwrap();
    spawn_listener(move |mut client| {
        loop {
            let request = read_message(&mut client)?;
            let length = (21 + hello.len() as u32).to_le_bytes();
            let (reply_id, request_id, flags_and_kind) = ([0; 4], &request[4..8], [0; 5]);
            let header = [&length[..], &reply_id, request_id, &OP_MSG.to_le_bytes()].concat();
            client.write_all(&[&header[..], &flags_and_kind, &hello].concat())?;
        }
    })
}
