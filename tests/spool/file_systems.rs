//! Full disks and power cuts on loop-mounted images. They need root: `.ci/file-systems` runs them.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{iter, thread};

use oplog_spool::{Error, Options, Spool};
use tempfile::TempDir;

use crate::common::*;
use crate::surroundings::assert_displaced;

/// A command that makes a file system, and the size of its image in MiB.
type Format = (&'static [&'static str], u64);

const EXT4: Format = (&["mkfs.ext4", "-q", "-b4096", "-m0"], 128);
/// The whole backlog is less than one default segment.
const TINY_EXT4: Format = (EXT4.0, 16);
const XFS: Format = (&["mkfs.xfs", "-q"], 300);
const BTRFS: Format = (&["mkfs.btrfs", "-q"], 256);

const LARGE_RECORD_LEN: usize = 100 << 10;

fn run(command: &mut Command) {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {complaint}");
}

/// A mounted image, which is unmounted on drop.
struct Volume {
    root: PathBuf,
    image: PathBuf,
    is_detached: bool,
    _home: TempDir,
}

impl Volume {
    fn new((mkfs, mebibytes): Format) -> Volume {
        Volume::mount(|image| {
            File::create(image)
                .unwrap()
                .set_len(mebibytes << 20)
                .unwrap();
            run(Command::new(mkfs[0]).args(&mkfs[1..]).arg(image));
        })
    }

    fn mount(make_image: impl FnOnce(&Path)) -> Volume {
        let home = tempfile::tempdir().unwrap();
        let (root, image) = (home.path().join("root"), home.path().join("image"));
        make_image(&image);
        fs::create_dir(&root).unwrap();
        run(Command::new("mount").arg("-oloop").args([&image, &root]));
        Volume {
            root,
            image,
            is_detached: false,
            _home: home,
        }
    }

    /// Only what has reached the device is in the copy. The original is unmounted before the
    /// copy is mounted, since the two have one UUID.
    fn cut_power(self, spool: Spool) -> Volume {
        Volume::mount(|copy| {
            run(Command::new("cp")
                .arg("--sparse=always")
                .arg(&self.image)
                .arg(copy));
            drop(spool);
            drop(self);
        })
    }

    fn open(&self, options: &Options) -> Spool {
        options.open(self.root.join("spool")).unwrap()
    }

    /// The bytes that have been written to its device.
    fn bytes_written(&self) -> u64 {
        let source = Command::new("findmnt")
            .args(["-no", "SOURCE"])
            .arg(&self.root)
            .output();
        let device = String::from_utf8(source.unwrap().stdout).unwrap();
        let name = device.trim().trim_start_matches("/dev/");
        let figures = fs::read_to_string(format!("/sys/block/{name}/stat")).unwrap();
        let sectors: u64 = figures.split_whitespace().nth(6).unwrap().parse().unwrap();
        sectors * 512
    }

    /// Another program's file. It is made early, as a full disk may have no room for its name.
    fn ballast(&self) -> File {
        File::create(self.root.join("ballast")).unwrap()
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        if self.is_detached {
            return;
        }
        // Lazily, so that it works even if a failed test has left files open.
        let status = Command::new("umount")
            .arg("--lazy")
            .arg(&self.root)
            .status();
        let unmounted = status.is_ok_and(|status| status.success());
        assert!(
            unmounted || thread::panicking(),
            "{:?} is still mounted",
            self.root
        );
    }
}

/// Takes whatever space is left.
fn exhaust(mut ballast: &File) {
    for len in [1 << 20, 4096] {
        let chunk = vec![1; len];
        let error = iter::repeat_with(|| ballast.write_all(&chunk)).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
        ballast.sync_all().unwrap();
    }
}

fn large_record(seq: u64) -> Vec<u8> {
    sized_record(seq, LARGE_RECORD_LEN)
}

/// Puts until the disk is full, and returns the last record that fitted.
fn fill(spool: &Spool) -> u64 {
    loop {
        let last = spool.stats().write_seq;
        if let Err(error) = spool.put(&large_record(last + 1)) {
            assert_matches!(
                error,
                Error::Full {
                    max_bytes: None,
                    ..
                }
            );
            assert_eq!(spool.stats().write_seq, last);
            return last;
        }
    }
}

fn drain(spool: &Spool, last: u64) {
    for seq in spool.stats().read_seq..=last {
        let batch = spool.read_batch(1).unwrap();
        assert!(bytes_of(&batch) == [large_record(seq)], "record {seq}");
        spool.advance(1).unwrap();
    }
    assert_eq!(spool.depth(), 0);
    assert_eq!(spool.last_write_ts().unwrap(), Some(ts(last)));
}

/// A file system may take a moment to free the space of a removed file.
fn assert_takes_puts(spool: &Spool, last: u64) {
    for seq in last + 1..=last + 20 {
        assert_eq!(
            spool.put_timeout(&large_record(seq), TEST_TIMEOUT).unwrap(),
            seq
        );
    }
    spool.sync().unwrap();
}

fn fill_reopen_drain_and_put(format: Format) {
    for options in writers(Options::new()) {
        let volume = Volume::new(format);
        let (spool, ballast) = (volume.open(&options), volume.ballast());
        let last = fill(&spool);
        let filled = last * LARGE_RECORD_LEN as u64;
        assert!(filled > (format.1 << 20) / 4, "full at {filled} bytes");
        exhaust(&ballast);
        spool.close().unwrap();
        exhaust(&ballast);

        let spool = volume.open(&options);
        drain(&spool, last);
        assert_takes_puts(&spool, last);
        drain(&spool, last + 20);
    }
}

fn survive_another_program_filling_the_disk(format: Format) {
    for options in writers(Options::new()) {
        let volume = Volume::new(format);
        let spool = volume.open(&options);
        assert_takes_puts(&spool, 0);
        let ballast = volume.ballast();
        exhaust(&ballast);
        // This writes into space that was reserved before the disk filled.
        let last = fill(&spool);
        spool.sync().unwrap();
        ballast.set_len(0).unwrap();
        assert_takes_puts(&spool, last);
        drain(&spool, last + 20);
    }
}

fn shrink_on_a_disk_that_another_program_filled(format: Format) {
    for (index, options) in writers(Options::new()).enumerate() {
        let volume = Volume::new(format);
        let (mut spool, ballast) = (volume.open(&options), volume.ballast());
        assert_takes_puts(&spool, 0);
        exhaust(&ballast);
        let last = fill(&spool);
        if index == 0 {
            spool.close().unwrap();
            exhaust(&ballast);
            spool = volume.open(&options);
        }
        exhaust(&ballast);
        drain(&spool, last);
        spool
            .put_timeout(&large_record(last + 1), TEST_TIMEOUT)
            .unwrap();
        assert!(spool.stats().disk_bytes < 1 << 20);
    }
}

fn detach_the_volume(format: Format) {
    let mut volume = Volume::new(format);
    let spool = volume.open(&manual_sync());
    put_each(&spool, 1..11);
    run(Command::new("umount").arg("--lazy").arg(&volume.root));
    volume.is_detached = true;
    put_each(&spool, 11..21);
    assert_displaced(spool.sync());
}

#[test]
#[ignore = "needs root"]
fn on_xfs_a_full_disk_under_shared_blocks_is_an_error_and_not_a_signal() {
    for options in writers(manual_sync()) {
        let volume = Volume::new(XFS);
        let (spool, ballast) = (volume.open(&options), volume.ballast());
        put_each(&spool, 1..2001);
        spool.advance(1).unwrap();
        let copy = volume.root.join("copy");
        run(Command::new("cp")
            .args(["-a", "--reflink=always"])
            .arg(spool.dir())
            .arg(&copy));
        exhaust(&ballast);

        assert_matches!(spool.put(&record(2001)), Err(Error::Full { .. }));
        assert_matches!(spool.advance(1), Err(Error::Full { .. }));
        ballast.set_len(0).unwrap();
        assert_eq!(
            spool.put_timeout(&record(2001), TEST_TIMEOUT).unwrap(),
            2001
        );
        spool.advance(1).unwrap();
        spool.close().unwrap();
        assert_holds(&volume.open(&options), 3..2002);
    }
}

#[test]
#[ignore = "needs root"]
fn on_xfs_an_advance_after_a_shutdown_is_an_error_and_not_a_signal() {
    let volume = Volume::new(XFS);
    let spool = volume.open(&manual_sync());
    put_each(&spool, 1..11);
    spool.advance(1).and_then(|()| spool.sync()).unwrap();
    put_each(&spool, 11..21);
    run(Command::new("xfs_io")
        .args(["-x", "-c", "shutdown"])
        .arg(&volume.root));
    assert_matches!(spool.sync(), Err(Error::SyncFailed { .. }));
    assert_matches!(spool.advance(1), Err(Error::Io { .. }));
    assert_matches!(spool.read_batch(1), Err(Error::Io { .. }));
}

#[test]
#[ignore = "needs root"]
fn a_sync_writes_little_more_than_was_put_at_any_pace() {
    // The records and their length between syncs. A burst comes before each.
    let paces = [(100, 1000), (1, 100_000), (5000, 1000), (20_000, 1000)];
    // Otherwise the kernel would be writing ext4's tables meanwhile.
    let ext4: &[&str] = &["mkfs.ext4", "-q", "-b4096", "-Elazy_itable_init=0"];
    for format in [(ext4, 512), (XFS.0, 512)] {
        for (count, len) in paces {
            let volume = Volume::new(format);
            let spool = volume.open(&manual_sync());
            let record = sized_record(0, len);
            let put_and_sync = |bytes: usize| {
                for _ in 0..bytes / len {
                    spool.put(&record).unwrap();
                }
                spool.wait_synced(spool.stats().write_seq).unwrap();
            };
            put_and_sync(40 << 20);
            put_and_sync(count * len);
            let before = volume.bytes_written();
            // At least 10 MB, so that a commit of the journal on its own timer counts for little.
            let syncs = (10_000_000 / (count * len)).max(10);
            (0..syncs).for_each(|_| put_and_sync(count * len));
            let ratio = (volume.bytes_written() - before) as f64 / (syncs * count * len) as f64;
            println!("{}, {count} of {len} bytes: {ratio:.3}", format.0[0]);
            assert!((1.0..=1.3).contains(&ratio));
        }
    }
}

fn cut_power_and_recover(format: Format) {
    for options in writers(manual_sync().segment_size(256 << 10)) {
        let mut volume = Volume::new(format);
        let mut spool = volume.open(&options);
        for _ in 0..3 {
            let first = spool.stats().write_seq + 1;
            let put_hundreds = |from: u64| {
                for start in (from..from + 2000).step_by(100) {
                    spool.put_batch(&records(start..start + 100)).unwrap();
                }
            };
            put_hundreds(first);
            spool.advance_to(first + 1500).unwrap();
            spool.sync().unwrap();
            put_hundreds(first + 2000);
            let before = spool.stats();

            volume = volume.cut_power(spool);
            spool = volume.open(&options.clone().create(false));
            let last = spool.stats().write_seq;
            assert!((before.synced_seq..=before.write_seq).contains(&last));
            assert_eq!(last % 100, 0, "part of a batch survived");
            assert_holds(&spool, before.read_seq..last + 1);
        }
    }
}

fn delete_at_the_mount_point(format: Format) {
    let volume = Volume::new(format);
    let before = files(&volume.root);
    let spool = Spool::open(&volume.root).unwrap();
    fill(&spool);
    spool.delete().unwrap();
    assert_eq!(files(&volume.root), before);
}

macro_rules! test_on {
    ($($name:ident: $format:ident),*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "needs root"]
            fn a_full_disk_can_be_opened_drained_and_written_again() {
                fill_reopen_drain_and_put($format);
            }

            #[test]
            #[ignore = "needs root"]
            fn puts_resume_when_another_program_frees_the_disk() {
                survive_another_program_filling_the_disk($format);
            }

            #[test]
            #[ignore = "needs root"]
            fn a_drained_spool_can_give_its_space_back() {
                shrink_on_a_disk_that_another_program_filled($format);
            }

            #[test]
            #[ignore = "needs root"]
            fn no_sync_succeeds_once_the_volume_is_detached() {
                detach_the_volume($format);
            }

            #[test]
            #[ignore = "needs root"]
            fn a_power_cut_keeps_what_was_synced_and_only_whole_batches() {
                cut_power_and_recover($format);
            }

            #[test]
            #[ignore = "needs root"]
            fn deleting_a_spool_that_fills_its_volume_leaves_the_mount_point() {
                delete_at_the_mount_point($format);
            }
        }
    )*};
}

test_on!(ext4: EXT4, tiny_ext4: TINY_EXT4, xfs: XFS, btrfs: BTRFS);
