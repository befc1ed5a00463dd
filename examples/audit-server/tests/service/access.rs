//! Tokens and TLS for clients, and credentials and TLS for NATS.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::harness::{Nats, Server, wait_until};

fn write_file(directory: &TempDir, name: &str, text: &str) -> String {
    let path = directory.path().join(name);
    fs::write(&path, text).unwrap();
    path.to_str().unwrap().into()
}

/// Returns the paths of a CA's certificate, and of a certificate for 127.0.0.1 and its key.
fn create_certificates(directory: &TempDir) -> [String; 3] {
    let common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    for specific in [
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=leaf -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ] {
        let mut command = Command::new("openssl");
        let output = command
            .current_dir(directory)
            .args(common.split(' ').chain(specific.split(' ')))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    ["ca.pem", "cert.pem", "key.pem"]
        .map(|name| directory.path().join(name).to_str().unwrap().into())
}

#[test]
fn only_a_token_for_the_tenant_stores_an_event() {
    let (directory, files) = (tempdir().unwrap(), tempdir().unwrap());
    let tokens = write_file(&files, "tokens", "some acme a%20b\nall *\n");
    let server = Server::start(&directory, &["--tokens-file", &tokens]);
    for route in ["events", "batches"] {
        assert_eq!(
            server.send(&format!("/{route}/acme"), &[], b"1").status,
            401
        );
        for (authorization, tenant, expected) in [
            ("Bearer wrong", "acme", 401),
            ("Basic all", "acme", 401),
            ("Bearer some", "other", 403),
            ("Bearer some", "acme%00", 403),
            ("Bearer some", "%61%20b", 200),
            ("Bearer all", "other", 200),
        ] {
            let reply = server.send(
                &format!("/{route}/{tenant}"),
                &[("Authorization", authorization)],
                b"1",
            );
            assert_eq!(reply.status, expected, "{authorization} for {tenant}");
        }
    }
    assert_eq!(
        (server.total("ingest_undelivered_events"), server.health()),
        (4, 200)
    );
    assert!(
        Server::refusal(&directory, &["--tokens-file", "missing"])
            .contains("cannot load the tokens")
    );
}

#[test]
fn https_is_served_while_a_handshake_hangs() {
    let (directory, files) = (tempdir().unwrap(), tempdir().unwrap());
    let [ca, certificate, key] = create_certificates(&files);
    assert!(
        Server::refusal(&directory, &["--tls-cert", &ca, "--tls-key", &key])
            .contains("cannot use the key")
    );
    assert!(
        Server::refusal(&directory, &["--tls-cert", &key, "--tls-key", &key])
            .contains("has no certificate")
    );
    let server = Server::start(
        &directory,
        &[
            "--tls-cert",
            &certificate,
            "--tls-key",
            &key,
            "--request-seconds=3",
        ],
    );
    let connect = || TcpStream::connect(server.url.strip_prefix("https://").unwrap()).unwrap();
    let mut silent = connect();

    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_file(ca).unwrap())
        .unwrap();
    #[expect(deprecated, reason = "only one provider is compiled in")]
    let config = ClientConfig::builder()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connection =
        ClientConnection::new(Arc::new(config), "127.0.0.1".try_into().unwrap()).unwrap();
    let (mut stream, mut status) = (StreamOwned::new(connection, connect()), [0; 12]);
    stream
        .write_all(b"POST /events/a HTTP/1.1\r\nHost: a\r\nContent-Length: 0\r\n\r\n")
        .unwrap();
    stream.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    assert_eq!(silent.read(&mut status).unwrap(), 0);
}

#[test]
fn nats_is_reached_with_a_ca_a_client_certificate_and_several_urls() {
    let (directory, files) = (tempdir().unwrap(), tempdir().unwrap());
    let [ca, certificate, key] = create_certificates(&files);
    let tls = format!(
        "tls {{ cert_file: {certificate:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}"
    );
    let [mut stopped, mut nats] = [(); 2].map(|()| {
        Nats::with_config(&format!(
            "{tls}\nauthorization {{ user: a, password: \"b,c\" }}"
        ))
    });
    stopped.process.kill();
    let urls = format!("tls://a:b,c@{},tls://{}", stopped.address, nats.address);
    let args = [
        "--nats",
        &urls,
        "--nats-ca",
        &ca,
        "--nats-cert",
        &certificate,
        "--nats-key",
        &key,
    ];

    let server = Server::start(&directory, &args[..4]);
    server.post("a", b"").durable();
    wait_until(|| nats.process.log().contains("TLS handshake error"));
    assert_eq!(server.total("ingest_nats_connected"), 0);
    drop(server);

    let server = Server::start(&directory, &args);
    server.wait_until_delivered();
    assert_eq!(server.total("ingest_nats_connected"), 1);
    nats.process.kill();
    wait_until(|| server.total("ingest_nats_connected") == 0);
    assert!(!server.process.log().contains("b,c"));
}

fn sign_jwt(issuer: &KeyPair, subject: &KeyPair, mut claims: Value) -> String {
    claims["version"] = json!(2);
    let payload = json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "nats": claims });
    let parts = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), payload];
    let signed = parts
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    format!(
        "{signed}.{}",
        BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap())
    )
}

#[test]
fn credentials_file_with_the_documented_permissions_suffices() {
    let (_, permissions) = include_str!("../../../../docs/audit-server.md")
        .split_once("```json\n")
        .unwrap();
    let permissions: Value =
        serde_json::from_str(permissions.split_once("```").unwrap().0).unwrap();
    let (operator, user) = (KeyPair::new_operator(), KeyPair::new_user());
    let (system, account) = (KeyPair::new_account(), KeyPair::new_account());
    let limits = json!({ "subs": -1, "conn": -1, "data": -1, "payload": -1, "disk_storage": -1, "streams": -1 });
    let config = format!(
        "operator: {:?}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {}: {:?}, {}: {:?} }}",
        sign_jwt(&operator, &operator, json!({ "type": "operator" })),
        system.public_key(),
        system.public_key(),
        sign_jwt(&operator, &system, json!({ "type": "account" })),
        account.public_key(),
        sign_jwt(
            &operator,
            &account,
            json!({ "type": "account", "limits": limits })
        ),
    );
    let claims = json!({
        "type": "user", "subs": -1, "data": -1, "payload": -1,
        "pub": { "allow": permissions["publish"] }, "sub": { "allow": permissions["subscribe"] },
    });
    let credentials = format!(
        "-----BEGIN NATS USER JWT-----\r\n{}\r\n------END NATS USER JWT------\r\n\r\n\
         -----BEGIN USER NKEY SEED-----\r\n{}\r\n------END USER NKEY SEED------\r\n",
        sign_jwt(&account, &user, claims),
        user.seed().unwrap()
    );
    let (directories, nats) = (
        [(); 3].map(|()| tempdir().unwrap()),
        Nats::with_config(&config),
    );
    let path = write_file(&directories[2], "user.creds", &credentials);
    let args = ["--nats", &nats.address, "--nats-creds", &path];
    let servers = [0, 1].map(|index| Server::start(&directories[index], &args));
    wait_until(|| {
        for server in &servers {
            server
                .send("/batches/a", &[("Idempotency-Key", "k")], b"1\n2")
                .durable();
            server.post("a", b"").durable();
        }
        servers
            .iter()
            .all(|server| server.total("ingest_tenant_conflicts_total") > 0)
    });
    servers.iter().for_each(Server::wait_until_delivered);
    assert!(
        !nats.process.log().contains("Violation"),
        "{}",
        nats.process.log()
    );
}
