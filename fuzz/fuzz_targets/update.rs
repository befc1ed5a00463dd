#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| oplog_spool::fuzz::update(data));
