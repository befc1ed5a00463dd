//! A cluster's logical time, with the signature that lets a client pass it to another server.

use bson::Timestamp;

use crate::oplog::raw_doc::{RawDoc, find_field};

#[derive(Clone, Debug)]
pub(crate) struct SignedTime {
    pub ts: Timestamp,
    pub(super) document: RawDoc,
}

impl SignedTime {
    /// The `$clusterTime` of a server's reply.
    pub fn parse_reply(reply: &[u8]) -> Option<SignedTime> {
        let document = RawDoc::parse(find_field(reply, "$clusterTime")?.document()?)?;
        let ts = document.get("clusterTime")?.timestamp()?;
        Some(SignedTime { ts, document })
    }
}
