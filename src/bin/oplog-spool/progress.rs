//! Progress on standard error, drawn only when that is a terminal.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::remaining_time::RemainingTime;

/// Counts bytes. The line is cleared when the bar is dropped.
pub fn bytes(total: Option<u64>) -> ProgressBar {
    match total {
        Some(_) => bar(
            total,
            "{prefix}{wide_bar} {bytes} of {total_bytes}{remaining}",
        ),
        None => bar(total, "{spinner} {bytes}, {bytes_per_sec}"),
    }
}

/// Counts records. The line is cleared when the bar is dropped.
pub fn records(total: Option<u64>) -> ProgressBar {
    match total {
        Some(_) => bar(
            total,
            "{prefix}{wide_bar} {human_pos} of {human_len} records{remaining}",
        ),
        None => bar(total, "{spinner} {human_pos} records"),
    }
}

/// Counts collections. The line is cleared when the bar is dropped.
#[cfg(feature = "mongodb")]
pub fn collections(total: Option<u64>) -> ProgressBar {
    bar(
        total,
        "{prefix}{wide_bar} {pos} of {len} collections{remaining}",
    )
}

fn bar(total: Option<u64>, template: &str) -> ProgressBar {
    ProgressBar::with_draw_target(total, ProgressDrawTarget::stderr())
        .with_style(
            ProgressStyle::with_template(template)
                .expect("the template is valid")
                .with_key("remaining", RemainingTime::default()),
        )
        .with_finish(ProgressFinish::AndClear)
}
