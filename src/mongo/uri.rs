//! Parsing the connection strings that `mongodump` takes, so that no message quotes a password.

use std::time::Duration;

use mongodb::options::{ClientOptions, ConnectionString, Tls};

use super::driver_error::permanent_error;
use crate::{Error, Result};

const ENCODE: &str =
    "percent-encode any of : / ? # [ ] @ % & ; in its user name, password and option values";

const DEFAULT_POOL_SIZE: u32 = 128;
const DEFAULT_SELECTION_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_REPLY_TIMEOUT: Duration = Duration::from_secs(15);
/// The server holds a request for new entries for a second before it says that there are none.
const MIN_REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// What a connection string asks for.
#[derive(Clone)]
pub(crate) struct Settings {
    pub options: ClientOptions,
    /// How long a member may take to answer. The driver has no such limit of its own.
    pub reply_timeout: Duration,
}

impl Settings {
    /// How long the driver looks for a suitable member.
    pub fn selection_timeout(&self) -> Duration {
        let timeout = self.options.server_selection_timeout;
        timeout.unwrap_or(DEFAULT_SELECTION_TIMEOUT)
    }

    pub fn is_direct(&self) -> bool {
        self.options.direct_connection == Some(true)
    }
}

pub(super) async fn parse_uri(uri: &str) -> Result<Settings> {
    let (scheme, rest) = uri
        .split_once("://")
        .filter(|(scheme, _)| matches!(*scheme, "mongodb" | "mongodb+srv"))
        .ok_or_else(|| invalid_uri_error("it must start with mongodb:// or mongodb+srv://"))?;
    let (credentials, mask, rest) = match rest.rfind('@') {
        // The driver would take the start of such a password for a host, and name it in errors.
        Some(at) if rest[..at].contains(['/', '?']) => return Err(invalid_uri_error(ENCODE)),
        Some(at) => (&rest[..=at], "user:password@", &rest[at + 1..]),
        None => ("", "", rest),
    };
    let (hosts, query) = rest.split_once('?').unwrap_or((rest, ""));
    let query = Query::parse(query)?;
    let with = |credentials| {
        format!(
            "{scheme}://{credentials}{hosts}?{}",
            query.to_driver_query()
        )
    };

    // The driver's message is shown only for a string that has no password to quote.
    ConnectionString::parse(with(mask))
        .map_err(|error| invalid_uri_error(&error.kind.to_string()))?;
    let parsed =
        ConnectionString::parse(with(credentials)).map_err(|_| invalid_uri_error(ENCODE))?;
    let mut options = ClientOptions::parse(parsed).await?;
    options.app_name.get_or_insert_with(|| "oplog-spool".into());
    // The driver's defaults would queue parallel commands behind each other's round trips.
    options.max_pool_size.get_or_insert(DEFAULT_POOL_SIZE);
    options.max_connecting.get_or_insert(DEFAULT_POOL_SIZE);
    if let Some(Tls::Enabled(tls)) = &mut options.tls
        && tls.ca_file_path.is_none()
    {
        // Where the system has no bundle, the driver falls back on its own list of public CAs.
        tls.ca_file_path = openssl_probe::probe().cert_file;
    }
    let reply_timeout = query.reply_timeout.unwrap_or(DEFAULT_REPLY_TIMEOUT);
    Ok(Settings {
        options,
        reply_timeout: reply_timeout.max(MIN_REPLY_TIMEOUT),
    })
}

fn invalid_uri_error(reason: &str) -> Error {
    permanent_error(format!("the URI is not valid: {reason}"))
}

fn unsupported_error(what: &str, advice: &str) -> Error {
    permanent_error(format!("{what} is not supported: {advice}"))
}

/// A connection string's options, under the names that the driver knows. Values stay encoded.
#[derive(Default)]
struct Query {
    options: Vec<(String, String)>,
    reply_timeout: Option<Duration>,
}

impl Query {
    fn parse(text: &str) -> Result<Query> {
        let mut query = Query::default();
        // What looks like an option after a secret may be the rest of that secret.
        let mut follows_secret = false;
        for pair in text.split(['&', ';']).filter(|pair| !pair.is_empty()) {
            let Some((name, value)) = pair.split_once('=') else {
                return Err(invalid_uri_error(&format!(
                    "an option has no value; {ENCODE}"
                )));
            };
            let key = name.to_lowercase();
            if !query.add_option(&key, value)? {
                return Err(match follows_secret {
                    true => invalid_uri_error(&format!("an option is unknown; {ENCODE}")),
                    false => unsupported_error(&format!("the URI option {name:?}"), "remove it"),
                });
            }
            follows_secret |= key.contains("password") || key == "authmechanismproperties";
        }
        Ok(query)
    }

    /// Returns whether the option is known.
    fn add_option(&mut self, key: &str, value: &str) -> Result<bool> {
        match (key, value.to_lowercase().as_str()) {
            ("connect", "direct") => self.set_option("directconnection", "true"),
            ("connect", "automatic") => {}
            ("connect", _) => return Err(invalid_uri_error("connect must be direct or automatic")),
            ("sockettimeoutms" | "timeoutms", _) => self.set_reply_timeout(value)?,
            ("compressors", names) => self.set_compressors(names),
            ("authmechanism", "gssapi") | ("gssapiservicename", _) => {
                return Err(unsupported_error("Kerberos (GSSAPI)", USE_OTHER_MECHANISM));
            }
            ("authmechanism", name @ ("mongodb-aws" | "mongodb-cr")) => {
                return Err(unsupported_error(&name.to_uppercase(), USE_OTHER_MECHANISM));
            }
            ("authmechanism", name) => self.set_option(key, &name.to_uppercase()),
            ("tlscertificatefile" | "tlsprivatekeyfile", _) => {
                let advice = "put both in one file, and name it with tlsCertificateKeyFile";
                return Err(unsupported_error(
                    "tlsCertificateFile with tlsPrivateKeyFile",
                    advice,
                ));
            }
            // The driver never asks an OCSP endpoint, but the option also turns TLS on.
            ("tlsdisableocspendpointcheck", _) => self.set_option("tls", "true"),
            // These ask for what the driver does anyway, or only tune speed.
            ("tlsallowinvalidhostnames", "false")
            | ("maxpoolsize" | "maxconnecting", "0")
            | ("zstdcompressionlevel", _) => {}
            _ if is_known_to_driver(to_standard_name(key), value) => {
                self.set_option(to_standard_name(key), value);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// The last value counts, except that tag sets add up.
    fn set_option(&mut self, key: &str, value: &str) {
        if key != "readpreferencetags" {
            self.options.retain(|(earlier, _)| earlier != key);
        }
        self.options.push((key.into(), value.into()));
    }

    /// Compressors are only offered to the server, so one that is unknown is left out.
    fn set_compressors(&mut self, names: &str) {
        let names = names.replace("%2c", ",");
        let is_known = |name: &&str| matches!(*name, "snappy" | "zlib" | "zstd");
        let known: Vec<_> = names.split(',').filter(is_known).collect();
        if !known.is_empty() {
            self.set_option("compressors", &known.join(","));
        }
    }

    fn set_reply_timeout(&mut self, milliseconds: &str) -> Result<()> {
        let milliseconds: u32 = milliseconds.parse().map_err(|_| {
            invalid_uri_error("socketTimeoutMS and timeoutMS take a number of milliseconds")
        })?;
        // Zero asks for no limit, under which one lost reply would block the reader forever.
        if milliseconds > 0 {
            self.reply_timeout = Some(Duration::from_millis(milliseconds.into()));
        }
        Ok(())
    }

    fn to_driver_query(&self) -> String {
        let pairs = self.options.iter();
        let pairs: Vec<_> = pairs.map(|(key, value)| format!("{key}={value}")).collect();
        pairs.join("&")
    }
}

const USE_OTHER_MECHANISM: &str = "sign in with a password (SCRAM or PLAIN) or MONGODB-X509";

/// `mongodump` also takes older names for some options.
fn to_standard_name(key: &str) -> &str {
    match key {
        "heartbeatintervalms" => "heartbeatfrequencyms",
        "maxstaleness" => "maxstalenessseconds",
        "sslcertificateauthorityfile" => "tlscafile",
        "sslclientcertificatekeyfile" => "tlscertificatekeyfile",
        "sslclientcertificatekeypassword" => "tlscertificatekeyfilepassword",
        "sslinsecure" => "tlsinsecure",
        "wtimeout" => "wtimeoutms",
        _ => key,
    }
}

/// The driver reports an unknown option by its offset alone, so each is tried by itself.
fn is_known_to_driver(key: &str, value: &str) -> bool {
    match ConnectionString::parse(format!("mongodb://localhost/?{key}={value}")) {
        Ok(_) => true,
        Err(error) => !error.kind.to_string().contains("Unsupported option"),
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use super::*;

    #[test]
    fn a_bad_uri_is_rejected_without_quoting_its_password() {
        for uri in [
            "ann:hunter2@127.0.0.1",
            "ann:hunter2://@127.0.0.1",
            "mongodb://ann:hunter2@",
            "mongodb://ann:hunter2@127.0.0.1:port",
            "mongodb://ann:hunter2@127.0.0.1/?tls=perhaps",
            "mongodb://ann:hunter2%zz@127.0.0.1",
            "mongodb://ann:x@hunter2@127.0.0.1",
            "mongodb://ann:hunter2/x@127.0.0.1",
            "mongodb://ann:x?tls=hunter2@127.0.0.1",
            "mongodb://127.0.0.1/?tlsCertificateKeyFilePassword=x&hunter2=y",
            "mongodb://127.0.0.1/?sslClientCertificateKeyPassword=x;hunter2",
            "mongodb://127.0.0.1/?tls=false&tlsCertificateKeyFilePassword=hunter2",
        ] {
            let error = block_on(parse_uri(uri)).err().unwrap();
            let shown = format!("{error} {error:?}");
            assert!(shown.contains("the URI is not valid"), "{shown}");
            assert!(!shown.contains("hunter2"), "{shown}");
        }
    }

    fn with_options(options: &str) -> Result<Settings> {
        block_on(parse_uri(&format!("mongodb://127.0.0.1/?{options}")))
    }

    #[test]
    fn mongodumps_spellings_mean_the_standard_options() {
        for (theirs, standard) in [
            ("connect=direct", "directConnection=true"),
            ("connect=automatic&maxPoolSize=0&", ""),
            ("replicaSet=a;replicaSet=b", "replicaSet=b"),
            ("compressors=none,zstd%2Czlib", "compressors=zstd,zlib"),
            ("compressors=disabled&zstdCompressionLevel=3", ""),
            ("sslCertificateAuthorityFile=ca.pem", "tlsCAFile=ca.pem"),
            ("sslInsecure=true", "tlsInsecure=true"),
            ("tlsDisableOCSPEndpointCheck=true", "tls=true"),
            ("wtimeout=5", "wTimeoutMS=5"),
        ] {
            let [ours, expected] = [theirs, standard].map(|text| with_options(text).unwrap());
            assert_eq!(ours.options, expected.options, "{theirs}");
        }
    }

    #[test]
    fn a_reply_always_has_a_time_limit() {
        for (options, seconds) in [
            ("", 15),
            ("socketTimeoutMS=0", 15),
            ("socketTimeoutMS=60000", 60),
            ("timeoutMS=1", 2),
        ] {
            let timeout = with_options(options).unwrap().reply_timeout;
            assert_eq!(timeout, Duration::from_secs(seconds), "{options}");
        }
    }

    #[test]
    fn what_cannot_work_is_rejected_by_name() {
        for (options, name) in [
            ("authMechanism=GSSAPI", "Kerberos"),
            ("authMechanism=MONGODB-AWS", "MONGODB-AWS"),
            ("tlsPrivateKeyFile=key.pem", "tlsCertificateKeyFile"),
            ("tlsAllowInvalidHostnames=true", "tlsAllowInvalidHostnames"),
            ("tsl=true", "\"tsl\""),
            ("timeoutMS=soon", "timeoutMS"),
        ] {
            let error = with_options(options).err().unwrap();
            assert!(error.to_string().contains(name), "{error}");
            assert!(!error.is_retryable());
        }
    }
}
