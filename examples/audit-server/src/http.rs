//! The routes.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Client;
use axum::body::{self, Body, Bytes};
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use http_body_util::LengthLimitError;
use oplog_spool::ingest::{Durable, Ingest, NewEvent};
use serde::Serialize;
use tokio::time;

use crate::args::Args;
use crate::failure::Failure;
use crate::metrics::Metrics;
use crate::tokens::Tokens;
use crate::{message, ndjson};

/// Escaping can triple an ID, and JetStream refuses a message with 64 KiB of headers.
const MAX_TENANT_BYTES: usize = 4096;
const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;
const MAX_BATCH_EVENTS: usize = 1000;
pub const INSTANCE_HEADER: HeaderName = HeaderName::from_static("audit-instance");

struct Service {
    ingest: Ingest,
    instance: Arc<str>,
    metrics: Metrics,
    tokens: Option<Tokens>,
    max_body_bytes: usize,
    max_batch_bytes: usize,
    extra_header_bytes: usize,
    body_timeout: Duration,
    nats: Option<Client>,
}

#[derive(Serialize)]
struct Confirmation {
    shard: u32,
    seq: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<usize>,
    instance: Arc<str>,
}

pub fn create_router(
    ingest: Ingest,
    args: &Args,
    metrics: Metrics,
    tokens: Option<Tokens>,
    nats: Option<Client>,
) -> Router {
    let service = Service {
        instance: ingest.instance().to_string().into(),
        ingest,
        metrics,
        tokens,
        max_body_bytes: args.max_body_bytes,
        max_batch_bytes: args.max_batch_bytes,
        extra_header_bytes: args.get_subjects().get_extra_header_bytes(),
        body_timeout: Duration::from_secs(args.request_seconds.into()),
        nats,
    };
    Router::new()
        .route("/events/{tenant}", post(submit_event))
        .route("/batches/{tenant}", post(submit_batch))
        .route("/metrics", get(get_metrics))
        .route("/healthz", get(check_health))
        .with_state(Arc::new(service))
}

impl Service {
    /// Runs before the body is read.
    fn check_access(&self, tenant: &str, headers: &HeaderMap) -> Result<(), Failure> {
        if let Some(tokens) = &self.tokens {
            let authorization = headers
                .get(header::AUTHORIZATION)
                .and_then(|value| value.to_str().ok());
            let Some(grant) = authorization.and_then(|value| tokens.find_grant(value)) else {
                return Err(Failure(
                    StatusCode::UNAUTHORIZED,
                    "the request has no valid bearer token".into(),
                ));
            };
            if !grant.allows_tenant(tenant) {
                return Err(Failure(
                    StatusCode::FORBIDDEN,
                    "the token is not valid for this tenant".into(),
                ));
            }
        }
        if tenant.len() > MAX_TENANT_BYTES {
            let message = format!("a tenant ID may have at most {MAX_TENANT_BYTES} bytes");
            return Err(Failure(StatusCode::URI_TOO_LONG, message));
        }
        Ok(())
    }

    /// An event that NATS will not take is refused here, while its sender can still be told.
    fn get_event_limit(&self, tenant: &str) -> usize {
        let storable = self.ingest.max_event_bytes().saturating_sub(tenant.len());
        let header_bytes = || message::header_bytes(tenant) + self.extra_header_bytes;
        let forwardable = self
            .nats
            .as_ref()
            .map(|client| client.max_payload().saturating_sub(header_bytes()));
        self.max_body_bytes
            .min(storable)
            .min(forwardable.unwrap_or(usize::MAX))
    }

    /// A body of up to `read_limit` is read to its end, so that the connection stays usable.
    async fn read_body(
        &self,
        body: Body,
        limit: usize,
        read_limit: usize,
    ) -> Result<Bytes, Failure> {
        let too_large = || Failure::too_large(format!("the body may have at most {limit} bytes"));
        match time::timeout(self.body_timeout, body::to_bytes(body, read_limit)).await {
            Err(_) => Err(Failure(
                StatusCode::REQUEST_TIMEOUT,
                "the body came too slowly".into(),
            )),
            Ok(Ok(bytes)) if bytes.len() <= limit => Ok(bytes),
            Ok(Ok(_)) => Err(too_large()),
            Ok(Err(error)) => match error.into_inner() {
                error if error.is::<LengthLimitError>() => Err(too_large()),
                error => Err(Failure::bad_request(format!(
                    "cannot read the body: {error}"
                ))),
            },
        }
    }

    fn confirm(
        &self,
        Durable { shard, seq, .. }: Durable,
        count: Option<usize>,
    ) -> Json<Confirmation> {
        let instance = self.instance.clone();
        Json(Confirmation {
            shard,
            seq,
            count,
            instance,
        })
    }
}

/// A key has no space, so that it cannot equal the key of an event in a batch.
fn parse_idempotency_key(headers: &HeaderMap) -> Result<Option<&str>, Failure> {
    let is_valid = |value: &HeaderValue| {
        (1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&value.len())
            && value.as_bytes().iter().all(u8::is_ascii_graphic)
    };
    let mut values = headers.get_all("idempotency-key").iter();
    match (values.next(), values.next()) {
        (None, _) => Ok(None),
        (Some(value), None) if is_valid(value) => Ok(value.to_str().ok()),
        _ => Err(Failure::bad_request(format!(
            "give one Idempotency-Key of 1 to {MAX_IDEMPOTENCY_KEY_BYTES} visible ASCII characters"
        ))),
    }
}

async fn submit_event(
    State(service): State<Arc<Service>>,
    Path(tenant): Path<String>,
    request: Request,
) -> Result<Json<Confirmation>, Failure> {
    let (head, body) = request.into_parts();
    service.check_access(&tenant, &head.headers)?;
    let idempotency_key = parse_idempotency_key(&head.headers)?;
    let body = service
        .read_body(
            body,
            service.get_event_limit(&tenant),
            service.max_body_bytes,
        )
        .await?;
    let event = NewEvent {
        body: &body,
        idempotency_key,
    };
    let receipt = service
        .ingest
        .submit_batch(&tenant, &[event])
        .map_err(|rejected| rejected.reason)?;
    // The queue has its own copy, and the wait may be long.
    drop(body);
    Ok(service.confirm(receipt.await?, None))
}

async fn submit_batch(
    State(service): State<Arc<Service>>,
    Path(tenant): Path<String>,
    request: Request,
) -> Result<Json<Confirmation>, Failure> {
    let (head, body) = request.into_parts();
    service.check_access(&tenant, &head.headers)?;
    let batch_key = parse_idempotency_key(&head.headers)?;
    let body = service
        .read_body(body, service.max_batch_bytes, service.max_batch_bytes)
        .await?;

    let (event_limit, mut lines) = (service.get_event_limit(&tenant), Vec::new());
    for (line, line_number) in ndjson::split_lines(&body).map_err(Failure::bad_request)? {
        if lines.len() == MAX_BATCH_EVENTS {
            return Err(Failure::too_large(format!(
                "a batch may have at most {MAX_BATCH_EVENTS} events"
            )));
        }
        if line.len() > event_limit {
            return Err(Failure::too_large(format!(
                "line {line_number} is too long: an event may have at most {event_limit} bytes"
            )));
        }
        ndjson::check_line(line, line_number).map_err(Failure::bad_request)?;
        lines.push((line, batch_key.map(|key| format!("{key} {}", lines.len()))));
    }
    let events = Vec::from_iter(lines.iter().map(|(line, key)| NewEvent {
        body: line.as_bytes(),
        idempotency_key: key.as_deref(),
    }));
    let receipt = service
        .ingest
        .submit_batch(&tenant, &events)
        .map_err(|rejected| rejected.reason)?;
    let count = events.len();
    drop(body);
    Ok(service.confirm(receipt.await?, Some(count)))
}

/// NATS is no part of it, since events are taken while that is down.
async fn check_health(State(service): State<Arc<Service>>) -> Result<&'static str, Failure> {
    let shards = service.ingest.stats();
    // A tenant fills its shard on every instance, so failing for it would remove them all.
    let has_writable_shard = shards.iter().any(|shard| !shard.cannot_write);
    for shard in &shards {
        let problem = if shard.is_closing {
            "is shutting down, or must be restarted"
        } else if shard.sync_failed {
            "has had a failed sync"
        } else if shard.cannot_write && !(has_writable_shard && shard.is_at_cap) {
            "cannot write, as on a full disk"
        } else {
            continue;
        };
        let reason = format!("shard {} {problem}", shard.shard);
        return Err(Failure(StatusCode::SERVICE_UNAVAILABLE, reason));
    }
    Ok("ok\n")
}

async fn get_metrics(State(service): State<Arc<Service>>) -> Result<impl IntoResponse, Failure> {
    let text = service.metrics.encode_text();
    let text =
        text.map_err(|error| Failure(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
