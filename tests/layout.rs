//! Imports in `src` point one way, as `docs/architecture.md` says.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the lowest to the highest. A module imports only those before it.
const LAYERS: [&str; 25] = [
    "format",
    "error",
    "oplog",
    "concurrency",
    "metrics",
    "disk",
    "log",
    "spool",
    "delivery",
    "worker",
    "convert",
    "mongo",
    "catalog",
    "source",
    "ingest",
    "persister",
    "inspect",
    "target",
    "capture",
    "replay",
    "copy",
    "compare",
    "migrate",
    "backup",
    "proof",
];

/// The layers that do no I/O, apart from what their `mod.rs` compiles only with the driver.
const PURE_LAYERS: [&str; 6] = ["oplog", "mongo", "catalog", "target", "replay", "migrate"];

/// A module's path from the crate's root.
type Module = Vec<String>;

/// The source of each module of the library, up to its tests.
fn sources(path: &Path, found: &mut BTreeMap<Module, String>) {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        let paths: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
        for path in paths.iter().filter(|path| !path.ends_with("bin")) {
            sources(path, found);
        }
        return;
    }
    let stem = path.with_extension("");
    let names = stem.iter().skip(1).map(|name| name.to_str().unwrap());
    let module = names.filter(|name| !["lib", "mod"].contains(name));
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    // The exports inside a `cfg_select!` are indented.
    let code = code.replace("\n        pub use ", "\npub use ");
    found.insert(module.map(String::from).collect(), code);
}

/// Every path that a tree such as `a::{b, c::{d, e}}` names.
fn flatten(tree: &str) -> Vec<String> {
    let (mut paths, mut prefixes, mut word) = (Vec::new(), Vec::new(), String::new());
    for character in tree.chars().chain([',']) {
        match character {
            '{' => prefixes.push(std::mem::take(&mut word).trim().to_owned()),
            ',' | '}' => {
                if let Some(name) = std::mem::take(&mut word).split_whitespace().next() {
                    paths.push(prefixes.concat() + name);
                }
                if character == '}' {
                    prefixes.pop();
                }
            }
            _ => word.push(character),
        }
    }
    paths
}

/// The paths in a module's `use` lines, or in its `pub use` lines, from the crate's root.
fn used_paths(module: &Module, source: &str, is_export: bool) -> Vec<Module> {
    let mut paths = Vec::new();
    for statement in source.split(';') {
        let starts = ["\nuse ", "\npub use ", "\npub(crate) use "];
        let starts = if is_export {
            &starts[1..]
        } else {
            &starts[..1]
        };
        let Some((_, tree)) = starts.iter().find_map(|start| statement.split_once(start)) else {
            continue;
        };
        for path in flatten(tree) {
            let mut absolute = module.clone();
            for name in path.split("::") {
                match name {
                    "crate" => absolute.clear(),
                    "super" => drop(absolute.pop()),
                    "self" => {}
                    _ => absolute.push(name.into()),
                }
            }
            paths.push(absolute);
        }
    }
    paths
}

/// The module that defines `path`, through any number of exports.
fn definer(path: &Module, sources: &BTreeMap<Module, String>) -> Module {
    let is_module = |len: &usize| sources.contains_key(&path[..*len]);
    let len = (0..=path.len()).rev().find(is_module).unwrap();
    let module = path[..len].to_vec();
    let exports = used_paths(&module, &sources[&module], true);
    match exports.iter().find(|export| export.last() == path.get(len)) {
        Some(export) if export != path => definer(export, sources),
        _ => module,
    }
}

fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    let mut all = BTreeMap::new();
    sources(Path::new("src"), &mut all);
    let mut imports = BTreeMap::new();
    for (module, source) in &all {
        let paths = used_paths(module, source, false);
        let mut definers: BTreeSet<_> = paths.iter().map(|path| definer(path, &all)).collect();
        // Another crate's path seems to be this module's own.
        definers.remove(module);
        imports.insert(module.clone(), definers);
    }
    assert!(imports.values().map(BTreeSet::len).sum::<usize>() > 300);
    imports
}

#[test]
fn no_files_form_a_cycle() {
    let mut left = imports();
    loop {
        let is_free = |imports: &BTreeSet<Module>| !imports.iter().any(|to| left.contains_key(to));
        let Some((free, _)) = left.iter().find(|(_, imports)| is_free(imports)) else {
            break;
        };
        left.remove(&free.clone());
    }
    assert!(
        left.is_empty(),
        "in a cycle, or above one: {:?}",
        left.keys()
    );
}

#[test]
fn each_layer_imports_only_those_below_it() {
    let rank = |module: &Module| LAYERS.iter().position(|layer| *layer == module[0]).unwrap();
    for (module, imports) in imports().iter().filter(|(module, _)| !module.is_empty()) {
        for import in imports {
            assert!(
                rank(import) <= rank(module),
                "{module:?} imports {import:?}"
            );
        }
    }
}

#[test]
fn each_part_of_the_queue_imports_only_those_listed_before_it() {
    let list = fs::read_to_string("src/spool/mod.rs").unwrap();
    let rank = |module: &Module| list.find(&format!("mod {};", module[1])).unwrap();
    let is_part = |module: &Module| module.len() == 2 && module[0] == "spool";
    for (part, imports) in imports().iter().filter(|(module, _)| is_part(module)) {
        for import in imports.iter().filter(|import| is_part(import)) {
            assert!(rank(import) < rank(part), "{part:?} imports {import:?}");
        }
    }
}

#[test]
fn modules_that_compile_without_the_driver_do_no_io() {
    let mut all = BTreeMap::new();
    sources(Path::new("src"), &mut all);
    let mut checked_count = 0;
    for (module, source) in &all {
        let [layer, name, ..] = &module[..] else {
            continue;
        };
        let declarations = all[&module[..1]].split("cfg_select!").next().unwrap();
        let is_pure =
            PURE_LAYERS.contains(&layer.as_str()) && declarations.contains(&format!("mod {name};"));
        if is_pure && name != "tests" {
            for forbidden in [
                "std::fs",
                "std::net",
                "mongodb::",
                "crate::disk",
                "crate::spool",
                "crate::Spool",
            ] {
                assert!(!source.contains(forbidden), "{module:?} uses {forbidden}");
            }
            checked_count += 1;
        }
    }
    assert!(checked_count > 40, "{checked_count}");
}

#[test]
fn only_the_client_and_the_source_use_the_driver() {
    let mut all = BTreeMap::new();
    sources(Path::new("src"), &mut all);
    let users = all
        .iter()
        .filter(|(_, source)| source.contains("use mongodb::"));
    let layers: BTreeSet<_> = users.map(|(module, _)| module[0].as_str()).collect();
    assert_eq!(layers, ["mongo", "source"].into());
}
