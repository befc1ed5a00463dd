//! Blocking requests to one prefix of an S3 bucket.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::time::Duration;

use futures_lite::StreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion};
use tokio_util::sync::CancellationToken;

use super::error::{BackupError, Result};
use crate::mongo::driver_error::sanitize_text;
use crate::mongo::runtime::Runtime;

pub(super) const URL_SCHEME: &str = "s3://";
/// Callers retry for longer, and report the outage meanwhile.
const MAX_RETRIES: usize = 3;
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);

/// Keys are relative to the prefix.
pub(super) struct Bucket {
    url: String,
    store: AmazonS3,
    prefix: Path,
    runtime: Runtime,
}

impl Bucket {
    /// It takes its endpoint and credentials from the `AWS_` variables, and sends no request yet.
    pub fn open(url: &str, cancellation: &CancellationToken) -> Result<Bucket> {
        let invalid = || {
            BackupError::reject(
                "the URL must have the form s3://bucket/prefix, with credentials only in the \
                 variables AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            )
        };
        let path = url.strip_prefix(URL_SCHEME).ok_or_else(invalid)?;
        let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
        let is_valid = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        if name.is_empty() || !name.chars().all(is_valid) {
            return Err(invalid());
        }
        let retry = RetryConfig {
            max_retries: MAX_RETRIES,
            retry_timeout: RETRY_TIMEOUT,
            ..RetryConfig::default()
        };
        let builder = AmazonS3Builder::from_env()
            .with_bucket_name(name)
            .with_retry(retry);
        Ok(Bucket {
            url: url.trim_end_matches('/').into(),
            prefix: Path::parse(prefix).map_err(|_| invalid())?,
            store: builder
                .build()
                .map_err(|it| BackupError::reject(format!("{url:?}: {it}")))?,
            runtime: Runtime::new(cancellation.clone())?,
        })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Returns `None` if there is no such object.
    pub fn get_object(&self, key: &str) -> Result<Option<(Vec<u8>, UpdateVersion)>> {
        self.send_request(key, async |path| {
            let object = match self.store.get(&path).await {
                Err(Error::NotFound { .. }) => return Ok(None),
                object => object?,
            };
            let (e_tag, version) = (object.meta.e_tag.clone(), object.meta.version.clone());
            Ok(Some((
                object.bytes().await?.into(),
                UpdateVersion { e_tag, version },
            )))
        })
    }

    pub fn put_object(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        self.send_request(key, async |path| {
            self.store.put(&path, bytes.into()).await.map(drop)
        })
    }

    /// Writes the object if it has the version `expected`, or is absent for `None`. Returns whether it did.
    pub fn put_conditionally(
        &self,
        key: &str,
        bytes: Vec<u8>,
        expected: Option<UpdateVersion>,
    ) -> Result<bool> {
        let mode = expected.map_or(PutMode::Create, PutMode::Update);
        self.send_request(key, async |path| {
            match self.store.put_opts(&path, bytes.into(), mode.into()).await {
                Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => Ok(false),
                result => result.map(|_| true),
            }
        })
    }

    pub fn delete_object(&self, key: &str) -> Result<()> {
        self.send_request(key, async |path| match self.store.delete(&path).await {
            Err(Error::NotFound { .. }) => Ok(()),
            result => result,
        })
    }

    /// The size of each object below `directory`, by its key relative to that.
    pub fn list_objects(&self, directory: &str) -> Result<BTreeMap<String, u64>> {
        self.send_request(directory, async |path| {
            let (mut objects, mut sizes) = (self.store.list(Some(&path)), BTreeMap::new());
            while let Some(object) = objects.try_next().await? {
                let key = object.location.as_ref().trim_prefix(path.as_ref());
                sizes.insert(key.trim_prefix('/').into(), object.size);
            }
            Ok(sizes)
        })
    }

    fn send_request<T>(
        &self,
        key: &str,
        request: impl AsyncFnOnce(Path) -> Result<T, Error>,
    ) -> Result<T> {
        let url = format!("{}/{key}", self.url);
        let path = Path::parse(format!("{}/{key}", self.prefix));
        let path = path.map_err(|it| BackupError::reject(format!("{url:?}: {it}")))?;
        let request = self
            .runtime
            .cancellation
            .run_until_cancelled(Box::pin(request(path)));
        let result = self.runtime.block_on(request).ok_or(BackupError::Stopped)?;
        result.map_err(|error| BackupError::ObjectStore {
            url,
            reason: describe_error(&error),
            retryable: matches!(error, Error::Generic { .. }),
        })
    }
}

/// The outer messages omit why a connection failed.
fn describe_error(error: &Error) -> String {
    let (mut text, mut source) = (error.to_string(), error.source());
    while let Some(cause) = source {
        if !text.contains(&cause.to_string()) {
            text += &format!(": {cause}");
        }
        source = cause.source();
    }
    sanitize_text(&text)
}
