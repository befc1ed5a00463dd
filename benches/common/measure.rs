//! Measuring other processes, and printing the results.

use std::fs;
use std::process::Command;
use std::time::Instant;

pub fn print_median(label: &str, mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let (min, median, max) = (
        values[0],
        values[values.len() / 2],
        values[values.len() - 1],
    );
    println!("{label:<44} {median:>7.2} ({min:.2} to {max:.2})");
    median
}

pub fn read_peak_megabytes(process_id: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process_id}/status")).unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

pub fn time_command(command: &mut Command) -> f64 {
    let start_time = Instant::now();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    start_time.elapsed().as_secs_f64()
}

pub fn read_setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}
