//! The status of each failed request.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use oplog_spool::ingest::{RejectReason, Unconfirmed};

/// A status and its reason. 503 always means "not stored", so it is always safe to retry.
pub struct Failure(pub StatusCode, pub String);

impl Failure {
    pub fn bad_request(reason: String) -> Failure {
        Failure(StatusCode::BAD_REQUEST, reason)
    }

    pub fn too_large(reason: String) -> Failure {
        Failure(StatusCode::PAYLOAD_TOO_LARGE, reason)
    }
}

impl From<RejectReason> for Failure {
    fn from(reason: RejectReason) -> Failure {
        match reason {
            RejectReason::TooLarge => {
                Failure::too_large("the request exceeds the size of a shard or of its queue".into())
            }
            RejectReason::EmptyBatch => Failure::bad_request(reason.to_string()),
            _ => Failure(StatusCode::SERVICE_UNAVAILABLE, reason.to_string()),
        }
    }
}

impl From<Unconfirmed> for Failure {
    fn from(outcome: Unconfirmed) -> Failure {
        let status = match outcome {
            Unconfirmed::NotWritten(_) => StatusCode::SERVICE_UNAVAILABLE,
            Unconfirmed::Unknown => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Failure(status, outcome.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Failure(status, reason) = self;
        let extra_header = match status {
            StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (status, extra_header, reason + "\n").into_response()
    }
}
