//! What a backup was configured with, and connecting to its source.

use std::path::PathBuf;
use std::time::Duration;

use super::progress::BackupProgress;
use crate::backup::error::{BackupError, Result};
use crate::backup::monitor::Monitor;
use crate::migrate::preflight::{check_access, check_shards};
use crate::migrate::privileges::find_user_privilege_problem;
use crate::mongo::error::Side;
use crate::mongo::load_limits::LoadLimits;
use crate::mongo::probes::Version;
use crate::mongo::session::Session;
use crate::oplog::mapping::NamespaceMapper;
use crate::source::deployment::Source;

pub(super) struct BackupSettings {
    pub directory: PathBuf,
    pub source_uri: String,
    pub shard_credentials: Option<String>,
    pub mapper: NamespaceMapper,
    pub includes_users: bool,
    pub snapshot_interval: Duration,
    pub retention: Option<Duration>,
    pub upload_url: Option<String>,
    pub upload_interval: Duration,
    pub limits: LoadLimits,
}

impl BackupSettings {
    pub fn connect(&self, monitor: &Monitor<BackupProgress>) -> Result<Session> {
        let mut session =
            Session::connect(Side::Source, &self.source_uri, monitor.cancellation.clone())?;
        session.limits = self.limits.clone();
        Ok(session)
    }

    pub fn open_oplog(&self, session: &Session) -> Result<Source> {
        let oplog = Source::new(session.client.clone(), self.shard_credentials.as_deref());
        Ok(oplog.map_err(|error| Side::Source.wrap_error(error))?)
    }

    pub fn check_source(&self, session: &mut Session) -> Result<()> {
        check_access([&mut *session], &self.mapper)?;
        check_shards(&self.open_oplog(session)?, &self.mapper.filter)?;
        let mut problems = Vec::new();
        if session.get_feature_version()? < Version::V5_0 {
            problems.push(
                "a snapshot needs a source with featureCompatibilityVersion 5.0 or later".into(),
            );
        }
        if self.mapper.filter.names_system_views() {
            problems.push("the filter names system.views: name the views themselves".into());
        }
        if self.includes_users {
            problems.extend(find_user_privilege_problem(session)?);
        }
        problems
            .is_empty()
            .ok_or(BackupError::Rejected { problems })
    }
}
