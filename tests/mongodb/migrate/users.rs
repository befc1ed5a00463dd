//! `--users`.

use mongodb::Client;
use oplog_spool::bson::{Document, doc};

use super::control::prepare_migration;
use super::support::*;
use crate::process::wait_until;
use crate::server::{Server, block_on};

/// Logs in to `database` as `login`, and returns whether `ns` can be read.
pub fn can_read(server: &Server, (login, database): (&str, &str), ns: &str) -> bool {
    let uri = server.uri().replace("//", &format!("//{login}@")) + "&authSource=" + database;
    let (database, collection) = ns.split_once('.').unwrap();
    block_on(async {
        let client = Client::with_uri_str(uri).await.unwrap();
        client
            .database(database)
            .collection::<Document>(collection)
            .find_one(doc! {})
            .await
            .is_ok()
    })
}

#[test]
fn cutover_copies_the_users_of_the_selected_databases_and_replaces_none() {
    let (mut source, mut target, mut migration) = prepare_migration();
    let create_user = |server: &Server, database, name: &str, password: &str, role: &str| {
        server.run_command(
            database,
            doc! { "createUser": name, "pwd": password, "roles": [role] },
        );
    };
    let privilege =
        doc! { "resource": { "db": "shop", "collection": "orders" }, "actions": ["find"] };
    source.run_command(
        "shop",
        doc! { "createRole": "viewer", "privileges": [privilege], "roles": [] },
    );
    source.run_command(
        "shop",
        doc! { "createRole": "clerk", "privileges": [], "roles": ["viewer"] },
    );
    for name in ["app", "both", "revoked"] {
        create_user(&source, "shop", name, "old", "clerk");
    }
    source.run_command(
        "shop",
        doc! { "grantRolesToUser": "app", "roles": [{ "role": "read", "db": "other" }] },
    );
    create_user(&source, "other", "unselected", "old", "read");
    create_user(&target, "store", "both", "own", "read");
    migration.use_documented_roles(&mut source, &mut target);
    let options = [
        "--ns",
        "shop",
        "--rename",
        "shop=store",
        "--rename",
        "shop.orders=store.sales",
        "--users",
    ];
    assert_preflight_exit(&migration, &options, 3, "userAdminAnyDatabase");
    target.run_admin_command(
        doc! { "grantRolesToUser": "limited", "roles": ["userAdminAnyDatabase"] },
    );

    let output = migration.sync_and_stop(&options);
    assert!(
        output.contains("that the cutover will copy: 4")
            && output.contains(r#"not replaced: "store.both""#),
        "{output}"
    );
    assert!(
        output.contains(r#"which are not selected: "other""#),
        "{output}"
    );

    // This cutover is killed once it has copied them.
    let delay = FailPoint::delay_commands(&target, &["drop"], 1000);
    let killed = migration.spawn_cutover(&options);
    wait_until(|| find_documents(&target, "admin.system.users").len() == 5);
    drop((killed, delay));
    source.run_command("shop", doc! { "updateUser": "app", "pwd": "new" });
    source.run_command("shop", doc! { "dropUser": "revoked" });
    // The run before it has asked for them.
    migration
        .spawn_cutover(&options[..6])
        .assert_exit(0, "It was verified");

    assert!(can_read(&target, ("app:new", "store"), "store.sales"));
    assert!(!can_read(&target, ("app:new", "store"), "store.notes"));
    assert!(!can_read(&target, ("app:new", "store"), "other.secrets"));
    assert!(can_read(&target, ("both:own", "store"), "store.notes"));
    let users = find_documents(&target, "admin.system.users");
    let ids = Vec::from_iter(users.iter().map(|it| it.get_str("_id").unwrap()));
    assert_eq!(
        ids,
        ["admin.limited", "admin.root", "store.app", "store.both"]
    );
    let names = block_on(target.client().database("admin").list_collection_names()).unwrap();
    assert!(
        names.iter().all(|it| it.starts_with("system.")),
        "{names:?}"
    );
}

#[test]
fn users_are_not_copied_by_default_or_after_the_cutover() {
    let (source, target, migration) = prepare_migration();
    source.run_command(
        "shop",
        doc! { "createUser": "app", "pwd": "secret", "roles": [] },
    );
    migration.sync_and_stop(&["--users"]);
    assert!(
        migration
            .sync_and_stop(&[])
            .contains("no longer copies users")
    );
    migration.spawn_cutover(&[]).assert_success();
    migration
        .spawn_cutover(&["--users"])
        .assert_failure("finished without its users");
    assert!(find_documents(&target, "admin.system.users").is_empty());
}
