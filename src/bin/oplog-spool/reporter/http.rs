//! `/metrics` and `/persist`.

use std::io::Cursor;
use std::thread;

use anyhow::{Result, anyhow};
use oplog_spool::Spool;
use oplog_spool::persister::Status;
use oplog_spool::prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tiny_http::{Header, Method, Request, Response, Server};

pub struct Endpoints(Server);

impl Endpoints {
    pub fn bind(address: &str) -> Result<Endpoints> {
        let server = Server::http(address);
        server
            .map(Endpoints)
            .map_err(|error| anyhow!("cannot listen on {address:?}: {error}"))
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.0.server_addr())
    }

    /// Answers from a thread of its own, until the process ends. `/persist` is about `spool`.
    pub fn serve(self, registry: Registry, spool: Option<Spool>) -> Result<()> {
        thread::Builder::new().name("http".into()).spawn(move || {
            for request in self.0.incoming_requests() {
                let response = handle_request(&request, spool.as_ref(), &registry)
                    .unwrap_or_else(|error| build_error(500, &error.to_string()));
                // It fails only for a client that has gone.
                drop(request.respond(response));
            }
        })?;
        Ok(())
    }
}

type Reply = Response<Cursor<Vec<u8>>>;

fn handle_request(request: &Request, spool: Option<&Spool>, registry: &Registry) -> Result<Reply> {
    if !matches!(request.method(), Method::Get | Method::Head) {
        return Ok(build_error(405, "use GET").with_header(build_header("Allow", "GET, HEAD")));
    }
    let (body, kind) = match (request.url().split('?').next(), spool) {
        (Some("/metrics"), _) => (
            TextEncoder::new().encode_to_string(&registry.gather())?,
            TEXT_FORMAT,
        ),
        (Some("/persist"), Some(spool)) => (
            serde_json::to_string(&Status::from(&spool.stats()))?,
            "application/json",
        ),
        (_, None) => return Ok(build_error(404, "only /metrics is served")),
        _ => return Ok(build_error(404, "only /metrics and /persist are served")),
    };
    Ok(Response::from_data(body).with_header(build_header("Content-Type", kind)))
}

fn build_error(status: u16, reason: &str) -> Reply {
    Response::from_string(format!("{reason}\n")).with_status_code(status)
}

fn build_header(name: &'static str, value: &'static str) -> Header {
    Header::from_bytes(name, value).expect("the headers are ASCII")
}
