//! The one way to the file system. All of the crate's `unsafe` code is in here.
//!
//! `seam` lists the system calls that the crate needs, and tests put a simulated disk behind it.
//! [`Dir`] and [`File`] add paths to errors, and are what the rest of the crate uses.

mod dir;
mod file;
#[allow(unsafe_code)]
mod fork;
mod in_place;
mod mapping;
mod os;
mod prefault;
#[allow(unsafe_code)]
mod read_map;
mod reservation;
mod seam;
#[cfg(any(test, fuzzing))]
pub(crate) mod sim;
mod view;
#[allow(unsafe_code)]
mod write_map;

pub(crate) use dir::{Dir, Lock};
pub(crate) use file::File;
pub(crate) use fork::Process;
pub(crate) use in_place::InPlaceWriter;
pub(crate) use mapping::{LARGE_PAGE, SMALLEST_PAGE};
pub(crate) use os::OsDisk;
pub(crate) use prefault::Prefaulter;
pub(crate) use reservation::Reservation;
pub(crate) use seam::{Disk, FileId, Mode, Pages, WriteMap};
pub(crate) use view::{Access, View};
