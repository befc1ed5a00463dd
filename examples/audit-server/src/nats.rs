//! Connecting to NATS, with the credentials kept out of every message.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use async_nats::{Client, ClientError, ConnectErrorKind, ConnectOptions, Event, ServerAddr};
use percent_encoding::percent_decode_str;
use tokio::sync::Notify;

use crate::tls;

const URL_FORM: &str = "the NATS URL must be nats://[USER:PASSWORD@ or TOKEN@]HOST[:PORT], or the \
                        same with tls://, and its credentials must be percent-encoded";

#[derive(clap::Args)]
pub struct NatsArgs {
    /// Forward to this server: nats://[USER:PASSWORD@ or TOKEN@]HOST[:PORT], or tls://. For a cluster, repeat it or
    /// separate the URLs with commas
    // A plain string, since clap repeats a value that it cannot parse, password and all.
    #[arg(
        long = "nats",
        value_name = "URL",
        env = "AUDIT_NATS_URL",
        hide_env_values = true
    )]
    urls: Vec<String>,

    /// Authenticate to NATS with this credentials file
    #[arg(long, value_name = "FILE", requires = "urls")]
    nats_creds: Option<PathBuf>,

    /// Require TLS to NATS, and trust these PEM certificates in place of the system's
    #[arg(long, value_name = "FILE", requires = "urls")]
    nats_ca: Option<PathBuf>,

    /// Require TLS to NATS, and present this PEM client certificate
    #[arg(long, value_name = "FILE", requires_all = ["urls", "nats_key"])]
    nats_cert: Option<PathBuf>,

    /// Its PEM private key
    #[arg(long, value_name = "FILE", requires = "nats_cert")]
    nats_key: Option<PathBuf>,
}

/// A token or a user, and a password.
type Credentials = (String, Option<String>);

/// Splits only before a scheme, since a password may have a comma.
fn split_urls(mut list: &str) -> Vec<&str> {
    let has_scheme = |url: &str| url.starts_with("nats://") || url.starts_with("tls://");
    let mut urls = Vec::new();
    while let Some((index, _)) = list
        .match_indices(',')
        .find(|&(index, _)| has_scheme(list[index + 1..].trim_start()))
    {
        urls.push(&list[..index]);
        list = list[index + 1..].trim_start();
    }
    urls.push(list);
    urls
}

/// Returns the address without its credentials.
fn parse_url(url: &str) -> Result<(ServerAddr, Option<Credentials>)> {
    let mut url = url
        .parse::<ServerAddr>()
        .ok()
        .context(URL_FORM)?
        .into_inner();
    // An unescaped '/', '?' or '#' in a secret would make its first part the host.
    let ends_at_port =
        matches!(url.path(), "" | "/") && url.query().is_none() && url.fragment().is_none();
    let is_one_host = url.host_str().is_some_and(|host| !host.contains(','));
    ensure!(
        ends_at_port && is_one_host && matches!(url.scheme(), "nats" | "tls"),
        URL_FORM
    );
    let credentials = (
        decode(url.username())?,
        url.password().map(decode).transpose()?,
    );
    // These fail only for a URL with no host.
    url.set_password(None)
        .and(url.set_username(""))
        .ok()
        .context(URL_FORM)?;
    let has_credentials = credentials != Credentials::default();
    Ok((
        ServerAddr::from_url(url)?,
        has_credentials.then_some(credentials),
    ))
}

impl NatsArgs {
    /// The client reads certificates only when it connects, so they are checked here first.
    async fn create_options(&self, url_credentials: Option<Credentials>) -> Result<ConnectOptions> {
        let mut options = match (&self.nats_creds, url_credentials) {
            (Some(_), Some(_)) => bail!("give either --nats-creds or credentials in the NATS URL"),
            (Some(path), None) => ConnectOptions::with_credentials_file(path)
                .await
                .with_context(|| format!("cannot load NATS credentials from {path:?}"))?,
            (None, Some((user, Some(password)))) => {
                ConnectOptions::with_user_and_password(user, password)
            }
            (None, Some((token, None))) => ConnectOptions::with_token(token),
            (None, None) => ConnectOptions::new(),
        };
        if let Some(path) = &self.nats_ca {
            tls::load_certificates(path)?;
            options = options
                .add_root_certificates(path.clone())
                .require_tls(true);
        }
        if let (Some(certificate_path), Some(key_path)) = (&self.nats_cert, &self.nats_key) {
            tls::load_certificates(certificate_path)?;
            tls::load_private_key(key_path)?;
            options = options
                .add_client_certificate(certificate_path.clone(), key_path.clone())
                .require_tls(true);
        }
        Ok(options)
    }
}

/// Returns at once and connects in the background, so that events are taken while NATS is down.
/// `connected` is notified of each connection. Without a URL there is no client.
pub async fn connect(args: &NatsArgs, connected: Arc<Notify>) -> Result<Option<Client>> {
    let (mut addresses, mut credentials) = (Vec::new(), None);
    for url in args.urls.iter().flat_map(|list| split_urls(list)) {
        let (address, url_credentials) = parse_url(url)?;
        if let Some(url_credentials) = url_credentials {
            let first = credentials.get_or_insert_with(|| url_credentials.clone());
            ensure!(
                *first == url_credentials,
                "the NATS URLs must not have different credentials"
            );
        }
        tracing::info!(url = %address.clone().into_inner(), "forwarding to NATS");
        addresses.push(address);
    }
    if addresses.is_empty() {
        return Ok(None);
    }
    let mut options = args.create_options(credentials).await?;
    // The client applies a URL's scheme to that server alone, and not to those that it discovers.
    if addresses.iter().any(ServerAddr::tls_required) {
        options = options.require_tls(true);
    }
    let options = options.name("audit-server").retry_on_initial_connect();
    let configured_servers = Vec::from_iter(addresses.iter().map(describe_server)).join(" or ");
    let causes = Arc::new(LoggedCauses::default());
    let options = options.reconnect_to_server_callback({
        let causes = causes.clone();
        // Only the server list has the cause: an event says no more than "IO error".
        move |servers, _| {
            for server in &servers {
                if let Some(cause) = &server.last_error {
                    causes.log_once(describe_server(&server.addr), cause);
                }
            }
            async { None }
        }
    });
    let options = options.event_callback(move |event| {
        match event {
            Event::Connected => {
                tracing::info!("connected to NATS");
                causes.clear();
                connected.notify_one();
            }
            // The server list omits a failed lookup.
            Event::ClientError(ClientError::Other(cause)) => {
                if cause == ConnectErrorKind::Dns.to_string() {
                    causes.log_once(configured_servers.clone(), &cause);
                }
            }
            event => tracing::warn!(%event, "the connection to NATS has changed"),
        }
        async {}
    });
    Ok(Some(options.connect(addresses).await?))
}

/// The connection errors that have been logged since the last connection.
#[derive(Default)]
struct LoggedCauses(Mutex<HashSet<(String, String)>>);

impl LoggedCauses {
    fn log_once(&self, server: String, cause: &str) {
        let mut logged = self.0.lock().expect("nothing panics under this lock");
        if logged.insert((server.clone(), cause.into())) {
            tracing::error!(server, cause, "cannot connect to NATS; it will be retried");
        }
    }

    fn clear(&self) {
        self.0
            .lock()
            .expect("nothing panics under this lock")
            .clear();
    }
}

fn describe_server(address: &ServerAddr) -> String {
    format!("{}:{}", address.host(), address.port())
}

fn decode(credential: &str) -> Result<String> {
    let text = percent_decode_str(credential).decode_utf8();
    Ok(text
        .ok()
        .context("the NATS credentials are not UTF-8")?
        .into())
}
