//! `backup` and `restore`.

mod guide;
mod object_store;
mod random;
mod restore;
mod retention;
mod s3_server;
mod sample;
mod support;
