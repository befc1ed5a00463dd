//! The subjects that events are published on.

use anyhow::{Result, ensure};
use async_nats::jetstream::stream::Config;
use oplog_spool::ingest::InstanceId;

use crate::message;

/// More than the header takes that names a shard's filter.
const FILTER_HEADER_BYTES: usize = 160;

#[derive(Clone)]
pub struct Subjects {
    pub stream: String,
    /// Whether each subject ends in a token for its tenant.
    pub has_tenant_token: bool,
}

impl Subjects {
    /// It also identifies the shard when its messages are on the subjects below it.
    pub fn get_shard_subject(&self, instance: InstanceId, shard: u32) -> String {
        format!("{}.{instance}.{shard}", self.stream)
    }

    pub fn get_event_subject(&self, shard_subject: &str, tenant_id: &str) -> String {
        match self.has_tenant_token {
            true => format!(
                "{shard_subject}.{}",
                message::encode_tenant_token(tenant_id)
            ),
            false => shard_subject.into(),
        }
    }

    /// The filter for a shard's new messages, and the one for those of a run with the other setting.
    pub fn get_filters(&self, shard_subject: &str) -> (String, String) {
        let (plain, by_tenant) = (shard_subject.into(), format!("{shard_subject}.*"));
        match self.has_tenant_token {
            true => (by_tenant, plain),
            false => (plain, by_tenant),
        }
    }

    /// What a message's headers take beyond [`message::header_bytes`].
    pub fn get_extra_header_bytes(&self) -> usize {
        if self.has_tenant_token {
            FILTER_HEADER_BYTES
        } else {
            0
        }
    }

    /// The subjects of a new stream.
    pub fn get_stream_subjects(&self) -> Vec<String> {
        let by_tenant = self
            .has_tenant_token
            .then(|| format!("{}.*.*.*", self.stream));
        [format!("{}.*.*", self.stream)]
            .into_iter()
            .chain(by_tenant)
            .collect()
    }

    /// Fails if delivery to tenant subjects could not resume correctly on this stream.
    pub fn check_stream(&self, config: &Config) -> Result<()> {
        if !self.has_tenant_token {
            return Ok(());
        }
        let stream = &self.stream;
        ensure!(
            config.metadata.contains_key("_nats.ver"),
            "--tenant-subjects needs NATS 2.11 or later"
        );
        let is_covering =
            |subject: &String| subject.ends_with('>') || subject.split('.').count() == 4;
        ensure!(
            config.subjects.iter().any(is_covering),
            "--tenant-subjects needs the subject {stream}.*.*.* in the stream {stream}: add it"
        );
        // A marker for one tenant would hide the shard's last event.
        ensure!(
            config.subject_delete_marker_ttl.is_none(),
            "--tenant-subjects needs a stream without subject_delete_marker_ttl"
        );
        Ok(())
    }
}
