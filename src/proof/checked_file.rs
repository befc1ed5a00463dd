//! A checked file that has been stored survives a power loss.

use std::collections::BTreeMap;
use std::path::Path;

use super::{DIR, Verdict, syncs};
use crate::disk::Dir;
use crate::disk::sim::Sim;
use crate::log::checked_file::{create_directory, decode_checked, store_checked};

fn store_and_lose_power(sim: Sim, _seed: u64) -> Verdict {
    let open_directory = || Dir::create_on(sim.disk(), Path::new(DIR)).unwrap();
    create_directory(sim.disk(), Path::new(DIR)).unwrap();
    for version in 0..3 {
        let expected = BTreeMap::from([("version".to_owned(), version)]);
        store_checked(&open_directory(), "file", &expected).unwrap();
        sim.lose_power();
        let bytes = open_directory().read("file", usize::MAX).unwrap();
        let found = bytes.and_then(|it| decode_checked(&it));
        require!(
            found == Some(expected),
            "version {version} became {found:?}"
        );
    }
    Ok(())
}

#[test]
fn each_sync_is_needed() {
    syncs::assert_each_is_needed(syncs::CHECKED_FILE, store_and_lose_power);
}
