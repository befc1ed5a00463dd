//! What any command-line tool is expected to do.

use std::io;

use crate::common::*;
use crate::support::*;

#[test]
fn every_subcommands_help_has_an_example() {
    Run::of(program().arg("--help")).quiet().prints("Examples:");
    let names = "stat verify dump export import capture repair advance delete completions";
    for name in names.split(' ') {
        Run::of(program().args([name, "--help"]))
            .quiet()
            .prints("Example");
    }
}

#[test]
fn the_version_is_the_crates() {
    Run::of(program().arg("--version"))
        .quiet()
        .prints(env!("CARGO_PKG_VERSION"));
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        Run::of(program().args(["completions", shell]))
            .quiet()
            .prints("skip-holes");
    }
}

#[test]
fn wrong_usage_exits_with_2_and_names_the_cause() {
    let scratch = Scratch::closed(3);
    for (line, cause) in [
        ("verify --frob", "--frob"),
        ("advance", "--through-seq"),
        ("dump --from-ts yesterday", "T:I"),
        ("dump --from-ts 1714564800", "Unix time"),
        ("export --from-seq 3 --to-seq 2", "ends before it starts"),
        (
            "export --from-ts 1700000003:1 --to-ts 1700000002:1",
            "ends before it starts",
        ),
    ] {
        assert_eq!(scratch.run(line).exits(2).says(cause).text(), "");
    }
}

fn into_closed_pipe(scratch: &Scratch, line: &str) -> Run {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    Run::of(command(&scratch.dir, line).stdout(writer))
}

#[test]
fn a_closed_pipe_is_a_quiet_end() {
    let scratch = Scratch::closed(30);
    for line in ["stat", "verify", "dump", "export", "dump --follow"] {
        into_closed_pipe(&scratch, line).quiet();
    }
}

#[test]
fn a_closed_pipe_does_not_hide_the_verdict_of_damage() {
    into_closed_pipe(&Scratch::damaged(), "verify").exits(1);
}

#[cfg(target_os = "linux")]
#[test]
fn output_that_does_not_fit_is_a_failure() {
    let (scratch, full) = (
        Scratch::closed(3),
        std::fs::File::create("/dev/full").unwrap(),
    );
    let run = Run::of(command(&scratch.dir, "export").stdout(full));
    run.exits(1).says("cannot write to standard output");
}

#[test]
fn a_path_never_reaches_the_terminal_raw() {
    let dir = Scratch::new().dir.join("\x1b[2J");
    let run = Run::of(&mut command(&dir, "stat")).exits(1).says("[2J");
    assert!(!run.stderr.contains('\x1b'));
}
