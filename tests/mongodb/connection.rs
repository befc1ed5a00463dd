//! Supported connection strings, and the error messages for the others.

use std::path::Path;
use std::process::Command;

use oplog_spool::bson::doc;
use tempfile::tempdir;

use crate::process::{BINARY, Process, UNTIL_NOW_FROM_OLDEST, count_containing, read_spool};
use crate::server::{Server, format_direct_uri, reserve_closed_address};
use crate::wire_protocol::start_mock_server;

const SHORT_SELECTION_TIMEOUT: &str = "serverSelectionTimeoutMS=2000";

fn spawn_capture(dir: &Path, uri: &str) -> Process {
    Process::spawn_capture(dir.join("spool"), uri, UNTIL_NOW_FROM_OLDEST)
}

#[test]
fn mongodump_uri_options_are_supported() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    for compressor in ["snappy", "zlib", "zstd"] {
        server.insert_marker(compressor);
        let uri = format!(
            "mongodb://{}/?connect=direct&compressors={compressor}&socketTimeoutMS=0&timeoutMS=9000",
            server.address()
        );
        spawn_capture(dir.path(), &uri).assert_success();
        assert_eq!(
            count_containing(&read_spool(dir.path().join("spool")), compressor),
            1
        );
        let counter = format!("network.compression.{compressor}.compressor.bytesIn");
        assert!(server.get_counter(&counter) > 0);
    }
}

#[test]
fn authentication_and_tls_succeed_or_name_the_missing_credential() {
    let (mut server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    let file = |name| dir.path().join(name).display().to_string();
    let read = |db| doc! { "role": "read", "db": db };
    for (user, roles) in [
        ("nothing", vec![]),
        ("local", vec![read("local")]),
        ("both", vec![read("local"), read("config")]),
        ("backup", vec![doc! { "role": "backup", "db": "admin" }]),
    ] {
        server.run_admin_command(doc! { "createUser": user, "pwd": "hunter2", "roles": roles });
    }
    server.enable_auth_and_tls(dir.path());

    let format_user_uri = |user: &str| server.uri().replace("//", &format!("//{user}:hunter2@"));
    let start_new_capture = |uri: &str| Process::spawn_capture(dir.path().join("new"), uri, &[]);
    start_new_capture(&server.uri()).assert_permanent_failure("must name a user");
    start_new_capture(&format_user_uri("nothing"))
        .assert_permanent_failure("read the database local");
    start_new_capture(&format_user_uri("local"))
        .assert_permanent_failure("read the database config");
    for user in ["both", "backup"] {
        start_new_capture(&format_user_uri(user))
            .wait_until_ready()
            .send_signal("TERM")
            .assert_success();
        spawn_capture(dir.path(), &format_user_uri(user)).assert_success();
        std::fs::remove_dir_all(dir.path().join("new")).unwrap();
    }

    let capture_over_tls = |password: &str, system_store: &str| {
        let uri = format!(
            "{}&{SHORT_SELECTION_TIMEOUT}&tlsCertificateKeyFile={}&tlsCertificateKeyFilePassword={password}",
            format_user_uri("both"),
            file("client.pem")
        );
        let mut command = Command::new(BINARY);
        command.args(["capture", &file("spool"), "--until", "now", "--uri", &uri]);
        Process::spawn(command.env("SSL_CERT_FILE", system_store))
    };
    let outputs = [
        capture_over_tls("hunter2", &file("ca.pem")).assert_success(),
        capture_over_tls("hunter2", &file("client.pem")).assert_permanent_failure("tlsCAFile"),
        capture_over_tls("hunter2x", &file("ca.pem"))
            .assert_permanent_failure("tlsCertificateKeyFilePassword"),
    ];
    assert!(!outputs.concat().contains("hunter2"), "{outputs:?}");
}

#[test]
fn wrong_replica_set_name_is_rejected_with_the_actual_name() {
    let (server, dir) = (Server::start_replica_set(&[]), tempdir().unwrap());
    for direct in [true, false] {
        let address = server.address();
        let options = format!("replicaSet=rs9&directConnection={direct}&{SHORT_SELECTION_TIMEOUT}");
        spawn_capture(dir.path(), &format!("mongodb://{address}/?{options}"))
            .assert_permanent_failure(r#"is a member of "rs0""#);
    }
    let uri = format!("mongodb://{}/?replicaSet=rs0", server.address());
    spawn_capture(dir.path(), &uri).assert_success();
}

#[test]
fn connection_errors_name_their_cause() {
    let (dir, closed_address) = (tempdir().unwrap(), reserve_closed_address().to_string());
    let connect = |address: &str| {
        spawn_capture(
            dir.path(),
            &format!("mongodb://{address}/?{SHORT_SELECTION_TIMEOUT}"),
        )
    };
    let connect_to_mock = |hello| connect(&start_mock_server(hello).to_string());

    connect(&closed_address).assert_failure(&format!("cannot reach {closed_address}"));
    // They run at once, because under load the driver's error can precede its heartbeat event.
    let connect_to_old = |_| connect_to_mock(doc! { "ismaster": true, "maxWireVersion": 8 });
    for process in Vec::from_iter((0..30).map(connect_to_old)) {
        process.assert_permanent_failure("older than MongoDB 4.4");
    }
    connect_to_mock(doc! {
        "ismaster": true, "maxWireVersion": 25,
        "setName": "rs0", "me": &closed_address, "primary": &closed_address, "hosts": [&closed_address],
    })
    .assert_failure("directConnection=true");
    connect_to_mock(doc! {
        "secondary": true, "maxWireVersion": 25, "setName": "rs0", "hosts": [&closed_address],
    })
    .assert_failure("a majority of its members");

    // The failure is transient while a member has not loaded its configuration.
    let starting = start_mock_server(doc! { "isreplicaset": true, "maxWireVersion": 25 });
    spawn_capture(dir.path(), &format_direct_uri(starting))
        .assert_failure("the server is starting");
    assert!(!dir.path().join("spool").exists());
}

#[test]
fn control_characters_from_the_server_are_escaped() {
    let dir = tempdir().unwrap();
    let name = "rs0\nready: \x1b[2J";
    let server =
        start_mock_server(doc! { "ismaster": true, "maxWireVersion": 25, "setName": name });
    let uri = format!("mongodb://{server}/?replicaSet=rs1&{SHORT_SELECTION_TIMEOUT}");
    let output = spawn_capture(dir.path(), &uri).assert_permanent_failure("is a member of");
    assert!(!output.trim_end().contains(char::is_control), "{output:?}");
}
