//! Replica sets on loopback.

use std::fmt::Display;
use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use futures_lite::StreamExt;
use mongodb::options::WriteConcern;
use mongodb::{Client, Collection};
use oplog_spool::OpTime;
use oplog_spool::bson::{Document, RawDocumentBuf, Timestamp, doc};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::process::{Process, wait_until};

pub fn block_on<T>(future: impl IntoFuture<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    RUNTIME.block_on(async { future.await })
}

pub const TEST_COMMANDS: &[&str] = &["--setParameter", "enableTestCommands=1"];

/// The TTL monitor is enabled, and its first pass comes after the test has ended.
pub const IDLE_TTL_MONITOR: &[&str] = &["--setParameter", "ttlMonitorSleepSecs=86400"];

/// The TTL monitor makes a pass every second.
pub const BUSY_TTL_MONITOR: &[&str] = &["--setParameter", "ttlMonitorSleepSecs=1"];

pub const CACHE_SIZE_OPTION: &str = "--wiredTigerCacheSizeGB";

const CERTIFICATE_SCRIPT: &str = "
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    $new -subj /CN=authority -keyout ca.key -out ca.pem
    for name in server client; do
      $new -subj /CN=$name -CA ca.pem -CAkey ca.key -keyout $name.key -out $name.pem \\
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
    done
    cat server.key >> server.pem
    openssl pkcs8 -topk8 -in client.key -passout pass:hunter2 >> client.pem
    openssl rand -hex 32 > keyfile
    chmod 600 keyfile
";

pub fn find_unused_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

/// Returns a loopback address that refuses connections until the process exits.
pub fn reserve_closed_address() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let address = listener.local_addr().unwrap();
    // The open connection keeps the port from being assigned to the server of another test.
    std::mem::forget((client, listener.accept().unwrap()));
    address
}

pub fn format_direct_uri(address: impl Display) -> String {
    format!("mongodb://{address}/?directConnection=true")
}

pub struct Server {
    program: String,
    process: Option<Process>,
    client: Option<Client>,
    dir: TempDir,
    port: u16,
    options: Vec<String>,
}

impl Server {
    /// A single-member replica set. All are named `rs0`, so the name does not identify one.
    pub fn start_replica_set(options: &[&str]) -> Server {
        let server = Server::start_member(options);
        server.initiate(&[], 0);
        server
    }

    /// A primary and a voting secondary. The election timeout is one hour, so the primary does not
    /// step down when the secondary is killed.
    pub fn start_pair() -> (Server, Server) {
        let (primary, secondary) = (Server::start_member(&[]), Server::start_member(&[]));
        primary.initiate(&[&secondary], 1);
        // A kill before the first checkpoint would restart initial sync, with a shorter oplog.
        wait_until(|| secondary.try_admin_command(doc! { "fsync": 1 }).is_ok());
        (primary, secondary)
    }

    /// A primary and a non-voting secondary that has test commands enabled.
    pub fn start_pair_with_one_vote() -> (Server, Server) {
        let (primary, secondary) = (
            Server::start_member(&[]),
            Server::start_member(TEST_COMMANDS),
        );
        primary.initiate(&[&secondary], 0);
        (primary, secondary)
    }

    /// Three members, any of which can be elected. The first is the primary.
    pub fn start_three_members() -> [Server; 3] {
        let members = [(); 3].map(|()| Server::start_member(&[]));
        members[0]
            .run_admin_command(doc! { "replSetInitiate": Server::build_config("rs0", &members) });
        members[0].step_up();
        for secondary in &members[1..] {
            wait_until(|| secondary.has_role("secondary"));
        }
        members
    }

    /// A replica set in which any of `members` can be elected, and none is without a command.
    pub fn build_config(name: &str, members: &[Server]) -> Document {
        let hosts = (0..)
            .zip(members)
            .map(|(id, member)| doc! { "_id": id, "host": member.address() });
        let settings = doc! { "electionTimeoutMillis": 3_600_000, "heartbeatIntervalMillis": 200 };
        doc! { "_id": name, "members": hosts.collect::<Vec<_>>(), "settings": settings }
    }

    pub fn step_up(&self) {
        wait_until(|| {
            drop(self.try_admin_command(doc! { "replSetStepUp": 1 }));
            self.has_role("isWritablePrimary")
        });
    }

    fn start_member(options: &[&str]) -> Server {
        Server::start_standalone(&[&["--replSet", "rs0"], options].concat())
    }

    /// A replica set of one member, of a `version` that `.ci/mongodb` installs.
    pub fn with_version(version: &str, options: &[&str]) -> Server {
        let server = Server::start_version(
            version,
            "mongod",
            &[&["--replSet", "rs0"], options].concat(),
        );
        server.initiate(&[], 0);
        server
    }

    /// `program` is `mongod` or `mongos`.
    pub fn start_version(version: &str, program: &str, options: &[impl ToString]) -> Server {
        let directory = match version {
            "8.0" => String::new(),
            _ => format!(
                "{}/target/mongodb-{version}/bin/",
                env!("CARGO_MANIFEST_DIR")
            ),
        };
        Server::start_program(&(directory + program), options)
    }

    pub fn start_standalone(options: &[&str]) -> Server {
        Server::start_program("mongod", options)
    }

    fn start_program(program: &str, options: &[impl ToString]) -> Server {
        let mut server = Server {
            program: program.into(),
            process: None,
            client: None,
            dir: TempDir::new().unwrap(),
            port: find_unused_port(),
            options: options.iter().map(ToString::to_string).collect(),
        };
        fs::create_dir(server.data_directory()).unwrap();
        server.start();
        server.client = Some(block_on(Client::with_uri_str(server.uri())).unwrap());
        server
    }

    fn initiate(&self, secondaries: &[&Server], votes: i32) {
        let mut members = vec![doc! { "_id": 0, "host": self.address() }];
        for (id, secondary) in (1..).zip(secondaries) {
            let host = secondary.address();
            members.push(doc! { "_id": id, "host": host, "priority": 0, "votes": votes });
        }
        let settings = doc! { "electionTimeoutMillis": 3_600_000, "heartbeatIntervalMillis": 200 };
        let config = doc! { "_id": "rs0", "members": members, "settings": settings };
        self.run_admin_command(doc! { "replSetInitiate": config });
        self.step_up();
        for secondary in secondaries {
            wait_until(|| secondary.has_role("secondary"));
        }
        self.insert_marker("first");
    }

    pub fn start(&mut self) {
        let mut command = Command::new(&self.program);
        command.args(["--bind_ip", "127.0.0.1", "--nounixsocket", "--port"]);
        command.arg(self.port.to_string());
        if self.program.ends_with("mongod") {
            command.arg("--dbpath").arg(self.data_directory());
            if !self
                .options
                .iter()
                .any(|option| option == CACHE_SIZE_OPTION)
            {
                command.args([CACHE_SIZE_OPTION, "0.25"]);
            }
        }
        command.args(&self.options);
        let mut process = Process::spawn(&mut command);
        process.wait_for_output("Waiting for connections");
        self.process = Some(process);
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Stops it cleanly, with a final checkpoint.
    pub fn shut_down(&mut self) {
        self.process
            .take()
            .unwrap()
            .send_signal("TERM")
            .assert_success();
    }

    pub fn start_as_primary(&mut self) {
        self.start();
        wait_until(|| self.has_role("isWritablePrimary"));
    }

    pub fn restart_with(&mut self, options: &[&str]) {
        self.kill();
        self.options.extend(options.iter().map(ToString::to_string));
        self.start_as_primary();
    }

    /// Requires authentication and allows TLS. Writes `ca.pem` and `client.pem`, whose key has the
    /// password `hunter2`, to `dir`. [`Server::client`] reconnects as root.
    pub fn enable_auth_and_tls(&mut self, dir: &Path) {
        if !dir.join("keyfile").exists() {
            let mut shell = Command::new("sh");
            Process::spawn(shell.args(["-ec", CERTIFICATE_SCRIPT]).current_dir(dir))
                .assert_success();
        }
        self.create_root_user();
        let file = |name| dir.join(name).display().to_string();
        self.restart_with(&[
            "--tlsMode=allowTLS",
            &format!("--tlsCertificateKeyFile={}", file("server.pem")),
            &format!("--tlsCAFile={}", file("ca.pem")),
            &format!("--keyFile={}", file("keyfile")),
        ]);
        self.log_in_as_root();
    }

    /// `root` alone may not read `system.views`.
    pub fn create_root_user(&self) {
        self.run_admin_command(
            doc! { "createUser": "root", "pwd": "root", "roles": ["root", "__system"] },
        );
    }

    pub fn log_in_as_root(&mut self) {
        let uri = self.uri().replace("//", "//root:root@");
        block_on(async { self.client = Some(Client::with_uri_str(uri).await.unwrap()) });
    }

    /// Like [`Server::enable_auth_and_tls`]. Returns the URI of a user who has `roles`.
    pub fn require_user(&mut self, dir: &Path, roles: &[&str]) -> String {
        self.run_admin_command(doc! { "createUser": "limited", "pwd": "secret", "roles": roles });
        self.enable_auth_and_tls(dir);
        self.uri().replace("//", "//limited:secret@")
    }

    pub fn has_role(&self, role: &str) -> bool {
        let hello = self.try_admin_command(doc! { "hello": 1 });
        hello.is_ok_and(|hello| hello.get_bool(role).unwrap())
    }

    pub fn data_directory(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn uri(&self) -> String {
        format_direct_uri(self.address())
    }

    pub fn client(&self) -> &Client {
        self.client.as_ref().unwrap()
    }

    pub fn collection(&self, name: &str) -> Collection<Document> {
        self.client().database("shop").collection(name)
    }

    pub fn try_admin_command(&self, command: Document) -> mongodb::error::Result<Document> {
        block_on(self.client().database("admin").run_command(command))
    }

    pub fn run_admin_command(&self, command: Document) -> Document {
        self.try_admin_command(command).unwrap()
    }

    /// Runs `command`, and asserts that it succeeds without write errors.
    #[track_caller]
    pub fn run_command(&self, database: &str, command: Document) -> Document {
        let reply = block_on(self.client().database(database).run_command(command)).unwrap();
        assert!(!reply.contains_key("writeErrors"), "{reply}");
        reply
    }

    /// Returns the `serverStatus` counter at the dotted `path`.
    pub fn get_counter(&self, path: &str) -> i64 {
        let status = self.run_admin_command(doc! { "serverStatus": 1 });
        let (parents, name) = path.rsplit_once('.').unwrap();
        let parent = parents
            .split('.')
            .fold(&status, |parent, key| parent.get_document(key).unwrap());
        parent.get_i64(name).unwrap()
    }

    /// Inserts a document with `text` into `shop.notes` with majority write concern, and returns
    /// the timestamp of its oplog entry.
    pub fn insert_marker(&self, text: &str) -> Timestamp {
        self.insert_marker_with(text, WriteConcern::majority())
    }

    pub fn insert_marker_with(&self, text: &str, concern: WriteConcern) -> Timestamp {
        block_on(async {
            let mut session = self.client().start_session().await.unwrap();
            let notes = self.collection("notes");
            let insert = notes
                .insert_one(doc! { "text": text })
                .write_concern(concern);
            insert.session(&mut session).await.unwrap();
            session.operation_time().unwrap()
        })
    }

    /// Returns the oplog entries from `from` to `until`, inclusive.
    pub fn read_oplog(&self, from: Timestamp, until: Timestamp) -> Vec<Vec<u8>> {
        let oplog = self.client().database("local").collection("oplog.rs");
        block_on(async {
            let cursor = oplog.find(doc! { "ts": { "$gte": from, "$lte": until } });
            let entries = cursor.await.unwrap();
            entries
                .map(|entry| RawDocumentBuf::into_bytes(entry.unwrap()))
                .collect()
                .await
        })
    }

    /// Asserts that `records` equal a contiguous range of the oplog.
    #[track_caller]
    pub fn assert_matches_oplog(&self, records: &[Vec<u8>]) {
        let oplog = self.read_oplog(
            get_entry_timestamp(&records[0]),
            get_entry_timestamp(&records[records.len() - 1]),
        );
        assert!(oplog == records, "the spool differs from the oplog");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        block_on(async { self.client = None });
    }
}

pub fn get_entry_timestamp(entry: &[u8]) -> Timestamp {
    OpTime::of(entry).unwrap().ts
}

pub fn format_timestamp(ts: Timestamp) -> String {
    format!("{}:{}", ts.time, ts.increment)
}
