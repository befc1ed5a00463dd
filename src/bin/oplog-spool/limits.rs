//! Parsing the options that limit the load on a server.

use std::num::NonZero;

use anyhow::{Context, Result};

/// A number without a unit is bytes, and is more likely meant as megabytes if it is this small.
pub fn parse_rate(text: &str) -> Result<NonZero<u64>> {
    let bytes = NonZero::new(parse_size::parse_size(text.trim_suffix("/s"))?);
    bytes
        .filter(|it| it.get() >= 64 << 10)
        .context("it must be at least 64KiB")
}

/// The driver's pool has 128 connections.
pub fn parse_parallelism(text: &str) -> Result<NonZero<u8>> {
    let count = text.parse::<NonZero<u8>>().ok();
    count
        .filter(|it| it.get() <= 64)
        .context("it must be from 1 to 64")
}
