//! The servers that a connection string names, and server selection.

use mongodb::Client;
use mongodb::error::{Error as DriverError, ErrorKind};
use mongodb::options::{ClientOptions, ReadPreference, SelectionCriteria, ServerAddress, Tls};

use super::driver_error::{permanent_error, transient_error};
use super::heartbeats::{Heartbeats, explain_incompatibility};
use super::member::{Hello, Member};
use super::runtime::with_timeout;
use super::uri::Settings;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Topology {
    pub client: Client,
    pub settings: Settings,
    heartbeats: Heartbeats,
}

impl Topology {
    pub fn new(settings: Settings) -> Result<Topology> {
        let heartbeats = Heartbeats::default();
        let mut options = settings.options.clone();
        options.sdam_event_handler = Some(heartbeats.create_event_handler());
        let client = Client::with_options(options)
            .map_err(|error| explain_bad_options(&error, &settings.options))?;
        Ok(Topology {
            client,
            settings,
            heartbeats,
        })
    }

    /// The same user and options, for one other server.
    pub fn redirect(&self, address: ServerAddress) -> Result<Topology> {
        let mut settings = self.settings.clone();
        settings.options.hosts = vec![address];
        Topology::new(settings)
    }

    /// Selects a server that the URI's read preference allows.
    pub async fn select_preferred(&self) -> Result<Member> {
        let preferred = self.client.selection_criteria().cloned();
        self.select_member(preferred.unwrap_or(ReadPreference::Primary.into()))
            .await
    }

    /// A direct connection returns its one server, regardless of `criteria`.
    pub async fn select_member(&self, criteria: SelectionCriteria) -> Result<Member> {
        let settings = &self.settings;
        let timeout = settings.selection_timeout() + settings.reply_timeout;
        let hello = match with_timeout(timeout, Hello::request(&self.client, criteria)).await? {
            Ok(hello) => hello,
            Err(error) => {
                let ErrorKind::ServerSelection { message, .. } = &*error.kind else {
                    return Err(error.into());
                };
                return Err(
                    explain_incompatibility(message).unwrap_or_else(|| self.explain_no_server())
                );
            }
        };
        if hello.awaits_configuration() {
            return Err(transient_error(
                "the server is starting, or its replica set has not been initiated",
            ));
        }
        Ok(Member::new(
            self.client.clone(),
            hello,
            settings.is_direct(),
            settings.reply_timeout,
        ))
    }

    fn explain_no_server(&self) -> Error {
        let options = &self.settings.options;
        let seeds: Vec<_> = options.hosts.iter().map(ToString::to_string).collect();
        self.heartbeats
            .explain_selection_failure(&seeds.join(", "), options.repl_set_name.as_deref())
    }
}

/// Creating a client only reads the URI's files, so a retry cannot succeed.
fn explain_bad_options(error: &DriverError, options: &ClientOptions) -> Error {
    let kind = &*error.kind;
    let is_about_files = matches!(kind, ErrorKind::Io(_) | ErrorKind::InvalidTlsConfig { .. });
    match &options.tls {
        Some(Tls::Enabled(tls)) if is_about_files && tls.cert_key_file_path.is_some() => {
            permanent_error(format!(
                "cannot use the TLS files ({kind}): tlsCertificateKeyFile must hold a certificate \
                 and its key. An encrypted key needs the right tlsCertificateKeyFilePassword, and \
                 the form that `openssl pkcs8 -topk8` writes"
            ))
        }
        _ => permanent_error(format!("cannot use the URI: {kind}")),
    }
}
