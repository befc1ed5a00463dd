//! Sharded clusters on loopback.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::thread;

use oplog_spool::bson::{Document, doc};
use tempfile::TempDir;

use crate::process::wait_until;
use crate::server::{Server, TEST_COMMANDS};

#[derive(Clone, Copy)]
pub struct ClusterOptions {
    pub version: &'static str,
    pub has_auth: bool,
    /// Whether the config server and the shard `a` have a second member.
    pub has_secondaries: bool,
}

impl Default for ClusterOptions {
    fn default() -> ClusterOptions {
        ClusterOptions {
            version: "8.0",
            has_auth: false,
            has_secondaries: false,
        }
    }
}

/// It starts with the shards `a` and `b`. With authentication, every client is logged in as root.
pub struct TestCluster {
    pub router: Server,
    pub config: Vec<Server>,
    /// The members of each shard.
    pub shards: [Vec<Server>; 2],
    options: ClusterOptions,
    key_directory: TempDir,
}

/// Returns a `mongos`, its config server and two shards.
pub fn start_sharded_cluster() -> [Server; 4] {
    let TestCluster {
        router,
        mut config,
        shards: [mut a, mut b],
        ..
    } = TestCluster::start(ClusterOptions::default());
    [router, config.remove(0), a.remove(0), b.remove(0)]
}

impl TestCluster {
    pub fn start(options: ClusterOptions) -> TestCluster {
        let key_directory = TempDir::new().unwrap();
        let key_file = key_directory.path().join("key");
        fs::write(&key_file, "0123456789abcdef").unwrap();
        fs::set_permissions(&key_file, Permissions::from_mode(0o600)).unwrap();
        let member_count = 1 + usize::from(options.has_secondaries);
        let [mut config, a, b] = thread::scope(|scope| {
            let start = |(name, count)| {
                let key_directory = &key_directory;
                scope.spawn(move || start_replica_set(name, count, options, key_directory))
            };
            [("config", member_count), ("a", member_count), ("b", 1)]
                .map(start)
                .map(|it| it.join().unwrap())
        });
        let mut arguments = list_common_arguments(options, &key_directory);
        arguments.push(format!(
            "--configdb={}",
            format_host("config", &config[..1])
        ));
        let mut router = Server::start_version(options.version, "mongos", &arguments);
        if options.has_auth {
            router.create_root_user();
            router.log_in_as_root();
        }
        add_secondaries("config", &mut config, options);
        let cluster = TestCluster {
            router,
            config,
            shards: [a, b],
            options,
            key_directory,
        };
        cluster.add_shard("a", &cluster.shards[0]);
        cluster.add_shard("b", &cluster.shards[1]);
        cluster
    }

    /// A replica set that can be added as a shard.
    pub fn start_spare_shard(&self, name: &str) -> Vec<Server> {
        start_replica_set(name, 1, self.options, &self.key_directory)
    }

    pub fn add_shard(&self, name: &str, members: &[Server]) {
        self.router
            .run_admin_command(doc! { "addShard": format_host(name, members) });
    }

    /// Returns once the shard has been drained and removed.
    pub fn remove_shard(&self, name: &str) {
        let command = doc! { "removeShard": name };
        self.retry_command(command.clone());
        wait_until(|| {
            let reply = self.router.run_admin_command(command.clone());
            reply.get_str("state").unwrap() == "completed"
        });
    }

    /// Repeats `command` while other operations on the cluster are in its way.
    #[track_caller]
    pub fn retry_command(&self, command: Document) {
        wait_until(|| {
            let result = self.router.try_admin_command(command.clone());
            result
                .inspect_err(|error| println!("{command}: {}", error.kind))
                .is_ok()
        });
    }

    pub fn move_primary(&self, database: &str, shard: &str) {
        self.retry_command(doc! { "movePrimary": database, "to": shard });
    }

    /// Gives the documents of `ns` from `bound` on to `shard`.
    pub fn split_and_move(&self, ns: &str, bound: Document, shard: &str) {
        self.retry_command(doc! { "split": ns, "middle": &bound });
        self.retry_command(doc! { "moveChunk": ns, "find": bound, "to": shard });
    }

    /// `arguments` has the key, and any other fields of `reshardCollection`.
    pub fn reshard_collection(&self, ns: &str, arguments: Document) {
        let mut command = doc! { "reshardCollection": ns };
        command.extend(arguments);
        self.run_resharding(ns, command);
    }

    /// The server would wait up to half a minute before it commits.
    pub fn run_resharding(&self, ns: &str, command: Document) {
        thread::scope(|scope| {
            let resharding = scope.spawn(|| self.retry_command(command));
            wait_until(|| {
                drop(
                    self.router
                        .try_admin_command(doc! { "commitReshardCollection": ns }),
                );
                resharding.is_finished()
            });
        });
    }
}

pub fn create_user(server: &Server, name: &str, roles: &[&str]) {
    server.run_admin_command(doc! { "createUser": name, "pwd": "secret", "roles": roles });
}

pub fn format_user_uri(server: &Server, name: &str) -> String {
    server.uri().replace("//", &format!("//{name}:secret@"))
}

fn format_host(name: &str, members: &[Server]) -> String {
    format!(
        "{name}/{}",
        Vec::from_iter(members.iter().map(Server::address)).join(",")
    )
}

fn list_common_arguments(options: ClusterOptions, key_directory: &TempDir) -> Vec<String> {
    let key_file = format!("--keyFile={}", key_directory.path().join("key").display());
    let arguments = TEST_COMMANDS.iter().map(ToString::to_string);
    arguments
        .chain(options.has_auth.then_some(key_file))
        .collect()
}

fn start_replica_set(
    name: &str,
    member_count: usize,
    options: ClusterOptions,
    key_directory: &TempDir,
) -> Vec<Server> {
    let mut arguments = list_common_arguments(options, key_directory);
    arguments.extend([
        format!("--replSet={name}"),
        (if name == "config" {
            "--configsvr"
        } else {
            "--shardsvr"
        })
        .into(),
        "--setParameter=orphanCleanupDelaySecs=1".into(),
        "--setParameter=reshardingMinimumOperationDurationMillis=0".into(),
        "--setParameter=reshardingCriticalSectionTimeoutMillis=60000".into(),
    ]);
    let mut members = Vec::from_iter(
        (0..member_count).map(|_| Server::start_version(options.version, "mongod", &arguments)),
    );
    // Before there is a user, no election can be requested, and only a single member needs none.
    let config = Server::build_config(name, &members[..1]);
    members[0].run_admin_command(doc! { "replSetInitiate": config });
    wait_until(|| members[0].has_role("isWritablePrimary"));
    // The config server's users are the cluster's, and are created through `mongos`.
    if name != "config" {
        if options.has_auth {
            members[0].create_root_user();
        }
        add_secondaries(name, &mut members, options);
    }
    members
}

fn add_secondaries(name: &str, members: &mut [Server], options: ClusterOptions) {
    if options.has_auth {
        members.iter_mut().for_each(Server::log_in_as_root);
    }
    for count in 2..=members.len() {
        let mut config = members[0].run_admin_command(doc! { "replSetGetConfig": 1 });
        let config = config.get_document_mut("config").unwrap();
        config.insert("version", config.get_i32("version").unwrap() + 1);
        config.insert(
            "members",
            Server::build_config(name, &members[..count]).remove("members"),
        );
        members[0].run_admin_command(doc! { "replSetReconfig": &*config });
        wait_until(|| members[count - 1].has_role("secondary"));
    }
}
