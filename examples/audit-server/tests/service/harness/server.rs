//! The server under test, and an HTTP client for it.

use std::path::Path;
use std::process::Command;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::Agent;

use super::{Process, wait_until};

pub struct Server {
    pub process: Process,
    pub url: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub retry_after: Option<String>,
    pub instance: Option<String>,
    pub text: String,
}

impl Reply {
    /// The shard and `seq` of a confirmed event.
    #[track_caller]
    pub fn durable(&self) -> (u64, u64) {
        assert_eq!(self.status, 200, "{}", self.text);
        let json: serde_json::Value = serde_json::from_str(&self.text).unwrap();
        (
            json["shard"].as_u64().unwrap(),
            json["seq"].as_u64().unwrap(),
        )
    }
}

fn agent() -> Agent {
    Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .build()
        .into()
}

pub fn post(url: &str, tenant: &str, body: &[u8]) -> Result<Reply, ureq::Error> {
    let tenant = utf8_percent_encode(tenant, NON_ALPHANUMERIC);
    send_request(&format!("{url}/events/{tenant}"), &[], body)
}

pub fn send_request(
    url: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> Result<Reply, ureq::Error> {
    let mut request = agent().post(url);
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    let mut response = request.send(body)?;
    let get_header = |name| Some(response.headers().get(name)?.to_str().unwrap().into());
    Ok(Reply {
        status: response.status().as_u16(),
        retry_after: get_header("retry-after"),
        instance: get_header("audit-instance"),
        text: response.body_mut().read_to_string()?,
    })
}

impl Server {
    /// It has the usual limit on open files.
    fn spawn(dir: &Path, args: &[&str]) -> Process {
        let mut command = Command::new("sh");
        command
            .args([
                "-c",
                r#"ulimit -n 1024 && exec "$0" "$@""#,
                env!("CARGO_BIN_EXE_audit-server"),
            ])
            .env_remove("AUDIT_NATS_URL");
        if !args.contains(&"--listen") {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        Process::spawn(command.arg("--dir").arg(dir).args(args))
    }

    pub fn start(dir: impl AsRef<Path>, args: &[&str]) -> Server {
        let process = Server::spawn(dir.as_ref(), args);
        let url = process.logged_after("listening on ");
        Server { process, url }
    }

    /// What a server that must not start says.
    pub fn refusal(dir: impl AsRef<Path>, args: &[&str]) -> String {
        let mut process = Server::spawn(dir.as_ref(), args);
        assert!(!process.wait().success());
        process.log()
    }

    pub fn post(&self, tenant: &str, body: &[u8]) -> Reply {
        post(&self.url, tenant, body).unwrap()
    }

    pub fn send(&self, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        send_request(&format!("{}{path}", self.url), headers, body).unwrap()
    }

    /// From the reply to a path that does not exist.
    pub fn get_instance(&self) -> String {
        self.send("/", &[], b"").instance.unwrap()
    }

    pub fn health(&self) -> u16 {
        let response = agent().get(format!("{}/healthz", self.url)).call();
        response.unwrap().status().as_u16()
    }

    pub fn metrics(&self) -> String {
        let response = agent().get(format!("{}/metrics", self.url)).call();
        response.unwrap().body_mut().read_to_string().unwrap()
    }

    /// A metric's sum over all shards.
    pub fn total(&self, name: &str) -> u64 {
        let (metrics, prefix) = (self.metrics(), format!("{name}{{"));
        let series = metrics.lines().filter(|line| line.starts_with(&prefix));
        let values = series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap());
        values.reduce(u64::saturating_add).expect("no such metric")
    }

    pub fn wait_until_delivered(&self) {
        wait_until(|| self.total("ingest_undelivered_events") == 0);
    }
}
