//! The bodies of the targets in `fuzz/`. Each panics when a promise is broken.
//!
//! Inputs are given right checksums on request, or the fuzzer would test nothing but the CRC.

use std::path::Path;
use std::sync::LazyLock;

use super::DIR;
use super::damage::Specimen;
use super::model::Life;
use super::ops::{Crash, Op, Setup};
pub use super::updates::update;
use crate::disk::sim::{Files, Sim};
use crate::format::cursor::{Pair, SLOT_LEN};
use crate::format::frame::{self, Codec, Kind};
use crate::format::meta::Meta;
use crate::format::segment::{Header, SegmentName};
use crate::log::names::{CURSOR, META};
use crate::{Error, Options};

static SPECIMEN: LazyLock<Specimen> = LazyLock::new(|| Specimen::new(0, Setup::MAPPED));
static COMPRESSED: LazyLock<Specimen> = LazyLock::new(|| Specimen::new(0, Setup::COMPRESSED));

fn triples(data: &[u8]) -> impl Iterator<Item = (u8, u8, u8)> {
    data.as_chunks().0.iter().map(|&[a, b, c]| (a, b, c))
}

/// A life on a faulty disk, checked against the model.
pub fn operations(data: &[u8]) {
    let mut life = Life::new(Sim::new(crc32fast::hash(data).into()));
    life.run(triples(data).take(200).map(Op::decode)).unwrap();
    life.finish(Crash::PowerLoss).unwrap();
}

/// A closed spool with bytes changed, and files cut, removed or copied over one another.
pub fn damaged_directory(data: &[u8]) {
    let (specimen, files) = damage(data);
    specimen.judge(&files).unwrap();
}

/// The same damage, repaired.
pub fn repair(data: &[u8]) {
    let (specimen, files) = damage(data);
    specimen.judge_repair(&files).unwrap();
}

fn damage(data: &[u8]) -> (&'static Specimen, Files) {
    let specimen: &Specimen = if data.len().is_multiple_of(2) {
        &SPECIMEN
    } else {
        &COMPRESSED
    };
    let mut files = specimen.files.clone();
    let paths: Vec<_> = specimen.files.keys().collect();
    for (choice, a, b) in triples(data).take(20) {
        let path = paths[usize::from(choice / 16) % paths.len()];
        let bytes = files.entry(path.clone()).or_default();
        let at = usize::from(u16::from_le_bytes([a, b])) % (bytes.len() + 1);
        match choice % 16 {
            0 => drop(files.remove(path)),
            1 => bytes.truncate(at),
            2 => bytes.insert(at, a),
            3 => bytes
                .iter_mut()
                .skip(at)
                .take(64)
                .for_each(|byte| *byte = 0),
            4 => bytes.clone_from(&specimen.files[paths[usize::from(a) % paths.len()]]),
            bit => bytes
                .iter_mut()
                .skip(at)
                .take(1)
                .for_each(|byte| *byte ^= 1 << (bit % 8)),
        }
    }
    (specimen, files)
}

/// A segment of arbitrary frames, in the place of one of the specimen's.
pub fn segment_bytes(data: &[u8]) {
    let Some((&choice, mut data)) = data.split_first() else {
        return;
    };
    let mut files = SPECIMEN.files.clone();
    let id = Meta::decode(&files[&Path::new(DIR).join(META)]).unwrap().id;
    let names = files
        .keys()
        .filter_map(|path| SegmentName::parse(path.file_name()?.to_str()?));
    let name = names.cycle().nth(choice.into()).unwrap();
    let header = Header { id, name };
    let (codec, mut segment, mut seq) = (
        Codec::new(&header),
        header.encode().to_vec(),
        name.first_seq,
    );
    while let Some((&[kind, step, len], rest)) = data.split_first_chunk() {
        let (payload, rest) = rest.split_at(rest.len().min(len.into()));
        data = rest;
        let Some(kind) = Kind::decode(kind % 8) else {
            segment.extend(payload);
            continue;
        };
        let mut body = [&(payload.len() as u32 + 4).to_le_bytes(), payload].concat();
        if kind == Kind::Block && step >= 128 {
            // Sound LZ4 around arbitrary entries.
            let packed = lz4_flex::block::compress(payload);
            let header = [
                packed.len() as u32 + 12,
                u32::from(step % 4),
                payload.len() as u32,
            ];
            body = [header.map(u32::to_le_bytes).as_flattened(), &packed].concat();
        }
        let offset = segment.len();
        segment.resize(offset + frame::HEADER_LEN + body.len(), 0);
        codec.encode(&mut segment[offset..], offset as u64, seq, kind, &body);
        seq += u64::from(step % 4);
    }
    files.insert(Path::new(DIR).join(name.to_string()), segment);
    survive(&files);
}

/// Arbitrary changes to `meta` and the cursor's slots.
pub fn metadata_bytes(data: &[u8]) {
    let mut files = SPECIMEN.files.clone();
    for (choice, at, byte) in triples(data) {
        let (name, range) = match usize::from(choice % 8) {
            slot @ 0..4 => {
                let offset = [Pair::Durable, Pair::Live][slot / 2].offset(slot % 2);
                (CURSOR, offset..offset + SLOT_LEN)
            }
            _ => (META, 0..SPECIMEN.files[&Path::new(DIR).join(META)].len()),
        };
        let sealed = &mut files.get_mut(&Path::new(DIR).join(name)).unwrap()[range];
        sealed[usize::from(at) % sealed.len()] = byte;
        if choice < 240 {
            let (fields, checksum) = sealed.split_last_chunk_mut().unwrap();
            *checksum = crc32fast::hash(fields).to_le_bytes();
        }
    }
    survive(&files);
}

/// Forged files have no right answer, but a spool that opens must hold together: reads keep to
/// their numbers, advancing past an error gets further, and a new record survives a reopen.
fn survive(files: &Files) {
    let sim = Sim::with_files(0, files);
    let spool = match Options::simulated(&sim).open(DIR) {
        Ok(spool) => spool,
        Err(_) => {
            assert!(sim.files() == *files, "a refusal changed the files");
            if super::repair::repair(&sim).is_err() {
                return;
            }
            Options::simulated(&sim)
                .open(DIR)
                .expect("a repaired spool opens")
        }
    };
    let _ = spool.find_after(bson::Timestamp {
        time: 10,
        increment: 0,
    });
    while spool.depth() > 0 {
        let read_seq = spool.stats().read_seq;
        let end = match spool.read_batch(3) {
            Ok(batch) => {
                assert!(
                    batch
                        .iter()
                        .map(|record| record.seq())
                        .eq(read_seq..batch.seqs().end)
                );
                batch
                    .iter()
                    .for_each(|record| assert!(record.document().as_bytes().len() >= 5));
                batch.seqs().end
            }
            Err(Error::Gap { seqs, .. } | Error::Corrupt { seqs, .. }) => seqs.end,
            Err(other) => panic!("{other}"),
        };
        assert!(end > read_seq, "stuck at {read_seq}");
        spool.advance_to(end).unwrap();
    }
    let record = super::record(1, 10);
    spool.put(&record).unwrap();
    spool.close().unwrap();
    let batch = Options::simulated(&sim)
        .open(DIR)
        .unwrap()
        .read_batch(2)
        .unwrap();
    assert!(batch.iter().map(|record| record.bytes()).eq([&record[..]]));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_meta_that_retires_an_unread_segment_can_be_repaired() {
        metadata_bytes(&[0xc5, 0x2c, 0x03]);
    }

    #[test]
    fn a_synced_record_that_ends_no_batch_can_be_repaired() {
        segment_bytes(&[
            11, 9, 9, 4, 2, 3, 6, 6, 0, 7, 0, 3, 0, 11, 12, 12, 7, 5, 3, 1, 4, 12, 6, 12, 11, 4, 7,
            9, 11, 2, 9, 8, 6, 2, 2, 12, 2, 11, 4, 6, 0,
        ]);
    }

    #[test]
    fn the_targets_pass_on_random_input() {
        for seed in 0..crate::proof::scaled(3000) {
            let mut rng = fastrand::Rng::with_seed(seed);
            // Small bytes make for short payloads and plausible numbers.
            let limit = [u8::MAX, 12][seed as usize % 2];
            let data: Vec<u8> = (0..rng.usize(..60)).map(|_| rng.u8(..=limit)).collect();
            for target in [
                operations,
                damaged_directory,
                repair,
                segment_bytes,
                metadata_bytes,
                update,
            ] {
                let passed = std::panic::catch_unwind(|| target(&data));
                assert!(passed.is_ok(), "seed {seed}: {data:?}");
            }
        }
    }
}
