//! Compressed input, and `mongodump` archives.

use std::fs;
use std::io::Write;

use oplog_spool::bson::{RawDocument, rawdoc};
use oplog_spool::inspect::{Aftermath, ImportCause};

use crate::support::{data, gzip, import, importer, records_in, sample};

const CHUNKS: [&str; 3] = ["lz4", "snappy", "zst"];
const ARCHIVE_MARK: &[u8] = b"\x6d\xe2\x99\x81";
const TERMINATOR: &[u8] = b"\xff\xff\xff\xff";

fn chunk(packing: &str) -> Vec<u8> {
    data(&format!("forms/chunk.oplog.{packing}"))
}

fn s2(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    let mut writer = minlz::Writer::new(&mut packed);
    writer.write_all(bytes).unwrap();
    writer.flush().unwrap();
    drop(writer);
    packed
}

/// With the checksum of its content, which the `zstd` command adds too.
fn zstd(bytes: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Fastest)
}

#[track_caller]
fn refusal(input: &[u8]) -> String {
    import(input).unwrap_err().to_string()
}

#[test]
fn each_packing_gives_the_same_entries() {
    let entries = import(&chunk("zst")[..]).unwrap();
    assert_eq!(entries.len(), 70);
    let first = RawDocument::from_bytes(&entries[0]).unwrap();
    assert_eq!(first.get_timestamp("ts").unwrap().time, 1_700_000_000);
    for packing in CHUNKS {
        assert_eq!(import(&chunk(packing)[..]).unwrap(), entries, "{packing}");
        let joined = import(&chunk(packing).repeat(2)[..]).unwrap();
        assert_eq!(joined, [&entries[..], &entries].concat(), "{packing}");
    }
}

#[test]
fn bson_and_json_are_read_from_s2_and_zstd() {
    for form in ["forms/sample.bson", "forms/sample.bsondump.json"] {
        for packed in [s2(&data(form)), zstd(&data(form))] {
            assert_eq!(import(&packed[..]).unwrap(), sample(), "{form}");
        }
    }
}

#[test]
fn any_number_of_parts_that_hold_no_data_are_passed_over() {
    let bson = data("forms/sample.bson");
    let padded = [s2(&bson), b"\xfe\0\0\0".repeat(500_000)].concat();
    assert_eq!(import(&padded[..]).unwrap(), sample());
    let skipped = [b"\x50\x2a\x4d\x18\x01\0\0\0x".repeat(1000), zstd(&bson)].concat();
    assert_eq!(import(&skipped[..]).unwrap(), sample());
}

#[test]
fn input_that_is_cut_short_or_has_bytes_after_its_end_is_refused() {
    let mut inputs = CHUNKS.map(chunk).to_vec();
    inputs.push(data("forms/with-oplog.archive"));
    for whole in inputs {
        for extra in [1, 2, 3, 4, 5, 8, 9, 59, 500] {
            assert!(import(&whole[..whole.len() - extra]).is_err(), "{extra}");
        }
        for extra in [1, 2, 3, 4, 5, 7, 9, 11, 13, 500] {
            let longer = [&whole[..], &whole[..extra]].concat();
            assert!(import(&longer[..]).is_err(), "{extra}");
        }
    }
}

#[test]
fn a_changed_bit_never_leaves_a_wrong_record_in_a_spool_that_stays() {
    let (bson, mut random) = (data("forms/sample.bson"), fastrand::Rng::with_seed(2));
    let archive = data("forms/with-oplog.archive");
    for whole in [gzip(&bson), zstd(&bson), s2(&bson), chunk("lz4"), archive] {
        let (records, mut refused) = (import(&whole[..]).unwrap(), 0);
        for _ in 0..40 {
            let mut changed = whole.clone();
            changed[random.usize(..whole.len())] ^= 1 << random.u8(..8);
            let dir = tempfile::tempdir().unwrap();
            importer().run(&dir, &b"{}"[..]).unwrap();
            let expected = match importer().append(true).run(&dir, &changed[..]) {
                Ok(_) => &records[..],
                Err(error) => {
                    assert!(matches!(error.aftermath, Aftermath::Unchanged), "{error}");
                    refused += 1;
                    &[]
                }
            };
            assert_eq!(records_in(dir.path())[1..], *expected);
        }
        assert!(refused > 0);
    }
}

#[test]
fn an_append_that_is_checked_first_leaves_no_file_behind() {
    let names = |input: &[u8]| {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(importer().append(true).run(&dir, input).unwrap(), 40);
        let entries = fs::read_dir(&dir).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        names
    };
    assert_eq!(
        names(&data("forms/sample.bson.gz")),
        names(&data("forms/sample.bson"))
    );
}

#[test]
fn a_header_cannot_ask_for_unbounded_memory() {
    // A block of 4 GiB, and a window of 2 GiB.
    let s2 = b"\xff\x06\0\0S2sTwO\0\x09\0\0\0\0\0\0\xff\xff\xff\xff\x0f";
    assert!(refusal(s2).contains("too large"));
    assert!(refusal(b"\x28\xb5\x2f\xfd\0\xa8\x01\0\0").contains("window"));
}

#[test]
fn other_packings_are_refused_by_name() {
    let tar = [&b"oplog.bson"[..], &[0; 247], b"ustar\x0000", &[0; 247]].concat();
    for (start, name) in [
        (&b"\xfd7zXZ\0\0\x04"[..], "xz"),
        (b"BZh91AY&SY", "bzip2"),
        (b"PK\x03\x04\x14\0", "zip"),
        (b"\xff\x06\0\0MinLz\x0b", "MinLZ"),
        (&tar, "tar"),
        (&gzip(&tar), "tar"),
    ] {
        assert!(refusal(start).contains(&format!("packed with {name},")));
    }
    assert!(refusal(&gzip(&chunk("zst"))).contains("zstd inside gzip"));
}

#[test]
fn bytes_that_only_start_like_a_record_are_not_appended() {
    let noise = [&b"\x09\0\0\0\x99\x98\x97\x96\0"[..], &[0xee; 100]].concat();
    let dir = tempfile::tempdir().unwrap();
    let error = importer().append(true).run(&dir, &noise[..]).unwrap_err();
    assert!(matches!(error.aftermath, Aftermath::Unchanged));
}

#[test]
fn an_archive_gives_its_oplog_alone() {
    let archive = data("forms/with-oplog.archive");
    for input in [gzip(&archive), archive] {
        let [entry] = &import(&input[..]).unwrap()[..] else {
            panic!("the oplog has one entry");
        };
        let entry = RawDocument::from_bytes(entry).unwrap();
        assert_eq!(entry.get_str("ns").unwrap(), "a.c");
    }
}

#[test]
fn an_archive_of_local_gives_the_oplog_from_among_other_collections() {
    let section = |collection: &str, checksum: Option<u64>, documents: &[Vec<u8>]| {
        let header = rawdoc! {
            "db": "local", "collection": collection,
            "EOF": checksum.is_some(), "CRC": checksum.unwrap_or(0).cast_signed(),
        };
        [header.as_bytes(), &documents.concat(), TERMINATOR].concat()
    };
    let entries = sample();
    let checksum = crc::Crc::<u64>::new(&crc::CRC_64_XZ).checksum(&entries.concat());
    let mut parts = vec![
        ARCHIVE_MARK.to_vec(),
        section("oplog.rs", None, &[]),
        section("oplog.rs", None, &entries[..25]),
        section("startup_log", None, &entries[..1]),
        section("oplog.rs", None, &entries[25..]),
        section("oplog.rs", Some(checksum), &[]),
    ];
    assert_eq!(import(&parts.concat()[..]).unwrap(), entries);
    parts.remove(4);
    assert!(refusal(&parts.concat()).contains("fails its checksum"));
    parts.pop();
    assert!(refusal(&parts.concat()).contains("ends before its oplog does"));

    parts[1] = section("startup_log", None, &[]);
    let error = import(&gzip(&parts.concat())[..]).unwrap_err();
    assert!(matches!(
        error.cause,
        ImportCause::Archive { gzipped: true }
    ));
}
