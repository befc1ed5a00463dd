//! Splitting the body of a batch into its events.

use serde::de::IgnoredAny;

/// The lines of `body` that are not blank, with their numbers and without their line endings.
pub fn split_lines(body: &[u8]) -> Result<impl Iterator<Item = (&str, usize)>, String> {
    let text = str::from_utf8(body).map_err(|error| format!("the body is not UTF-8: {error}"))?;
    let lines = text
        .strip_prefix('\u{feff}')
        .unwrap_or(text)
        .lines()
        .zip(1..);
    Ok(lines.filter(|(line, _)| !line.trim_ascii().is_empty()))
}

/// Without this, JSON that is printed on several lines would be stored as fragments.
pub fn check_line(line: &str, line_number: usize) -> Result<(), String> {
    match serde_json::from_str::<IgnoredAny>(line) {
        Ok(_) => Ok(()),
        Err(error) => Err(format!(
            "line {line_number} is not one JSON value: see its column {}",
            error.column()
        )),
    }
}
