//! Records to and from the forms that MongoDB's tools use.
#![cfg(feature = "cli")]

mod command;
mod failing;
mod packed;
mod printing;
mod reading;
mod support;
