//! Measures the binary under test beside the one that `BASELINE_BINARY` names.

use std::env;
use std::time::Duration;

use crate::process::BINARY;

/// The absolute path in `BASELINE_BINARY`, if that is set.
pub fn get_baseline_binary() -> Option<String> {
    let path = std::fs::canonicalize(env::var_os("BASELINE_BINARY")?);
    let path = path.expect("BASELINE_BINARY must name a file");
    Some(path.to_str().unwrap().into())
}

/// Calls `measure` with each binary in `ROUNDS` rounds, and prints the medians and their ratio.
pub fn compare_binaries(label: &str, baseline: &str, mut measure: impl FnMut(&str) -> Duration) {
    let round_count = env::var("ROUNDS").map_or(7, |count| count.parse().unwrap());
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..round_count {
        // The order alternates, so that neither binary always runs with the warmer cache.
        for index in [round % 2, 1 - round % 2] {
            times[index].push(measure([baseline, BINARY][index]).as_secs_f64());
        }
    }
    let [(baseline_median, baseline_text), (median, text)] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        let (min, median, max) = (times[0], times[round_count / 2], times[round_count - 1]);
        (median, format!("{median:.3} s ({min:.3} to {max:.3})"))
    });
    let ratio = median / baseline_median;
    println!("{label:<28} baseline {baseline_text}, current {text}, time ratio {ratio:.2}");
}
