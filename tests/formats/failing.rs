//! What `Importer` refuses, and what it leaves.

use std::io::{self, Read};

use oplog_spool::inspect::{Aftermath, ImportCause, MAX_JSON_RECORD_BYTES};

use crate::support::{data, gzip, import, importer, records_in, sample};

#[track_caller]
fn assert_refused(input: impl Read, start: &str, part: &str) {
    let message = import(input).unwrap_err().to_string();
    assert!(
        message.starts_with(start) && message.contains(part),
        "{message}"
    );
}

#[test]
fn bad_bson_is_placed_by_record_and_offset() {
    let good = sample()[..2].concat();
    let place = format!("record 3, at offset {}:", good.len());
    for (tail, reason) in [
        (&b"\x09\0"[..], "ends inside its length"),
        (b"\x09\0\0\0\x0a", "ends after 5 of its 9 bytes"),
        (b"\0\0\0\0", "a length of 0"),
        (b"\xff\xff\xff\x7f", "a length of 2147483647"),
        (b"\x05\0\0\0\x01", "does not end in a zero byte"),
    ] {
        assert_refused(good.chain(tail), &place, reason);
    }
}

#[test]
fn bad_json_is_placed_by_record_offset_and_line() {
    for (tail, reason) in [
        (&b"{\n \"a\": nope}"[..], "(line 3, column 8)"),
        (b"{\"a\":", "ends inside it; it starts on line 2"),
        (b"{\"a\":\"caf\xe9\"}", "invalid unicode"),
        (br#"{"\u0000":1}"#, "NUL"),
        (br#"{"a":{"$oid":"12"}}"#, "invalid `$oid`"),
        (br#"{"a":{"$numberInt":"1","b":2}}"#, "only key"),
        (br#"{"a":{"$timestamp":{"t":1,"t":2}}}"#, "extra key"),
        (br#"{"a":{"$scope":{}}}"#, "one `$code`"),
        (br#"{"a":{"$numberDecimal":""}}"#, "not a number"),
        (br#"{"a":{"$binary":"AA=="}}"#, "needs a `$type`"),
        (
            br#"{"a":{"$binary":"?","$type":"00"}}"#,
            "invalid `$binary`",
        ),
        (br#"{"a":NaN}"#, r#"expected value at "NaN}""#),
        (b"42", "expected a JSON object"),
    ] {
        assert_refused(b"{}\n".chain(tail), "record 2, at offset 3:", reason);
    }
}

#[test]
fn an_array_must_be_whole() {
    for json in ["[{}", "[{},", "[{},]", "[{} {}]", "[{},[]]"] {
        assert_refused(json.as_bytes(), "record 2,", "expected");
    }
}

#[test]
fn an_unknown_form_is_told_the_known_ones() {
    assert_refused(
        &b"ts,op,ns\n"[..],
        "record 1,",
        "BSON, Extended JSON, a mongodump archive, gzip, zstd",
    );
}

#[test]
fn gzip_without_its_checksum_is_refused() {
    for form in ["forms/sample.bson", "forms/sample.bsondump.json"] {
        let packed = gzip(&data(form));
        assert_refused(&packed[..packed.len() - 8], "record 41,", "cannot be read");
    }
}

#[test]
fn endless_nesting_is_refused_without_overflowing_the_stack() {
    for (level, reason) in [
        ("[", "levels deep"),
        (r#"{"a":"#, "levels deep"),
        (r#"{"$scope":{"a":"#, "levels deep"),
        (r#"{"$date":"#, "invalid `$date`"),
    ] {
        let json = format!(r#"{{"a":{}"#, level.repeat(100_000));
        assert_refused(json.as_bytes(), "record 1,", reason);
    }
}

#[test]
fn an_endless_json_record_is_refused_at_the_limit() {
    let limit = format!("over {} MiB of JSON", MAX_JSON_RECORD_BYTES >> 20);
    assert_refused(br#"{"a":""#.chain(io::repeat(b'x')), "record 1,", &limit);
}

#[test]
fn a_message_never_carries_the_inputs_control_characters() {
    let json = br#"{"a":{"$timestamp":{"\u001b[2J":1}}}"#;
    let message = import(&json[..]).unwrap_err().to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
}

#[test]
fn a_spool_that_was_there_before_is_never_removed() {
    let dir = tempfile::tempdir().unwrap();
    importer().run(&dir, io::empty()).unwrap();
    let error = importer().run(&dir, &b"{} {} {"[..]).unwrap_err();
    assert!(matches!(
        error.aftermath,
        Aftermath::Kept {
            imported: 2,
            skip: 2
        }
    ));
    assert_eq!(records_in(dir.path()).len(), 2);
}

#[test]
fn a_second_failure_counts_from_the_start_of_the_input() {
    let dir = tempfile::tempdir().unwrap();
    let failed = importer()
        .append(true)
        .skip(2)
        .run(&dir, &b"{} {} {} {"[..]);
    assert!(matches!(
        failed.unwrap_err().aftermath,
        Aftermath::Kept {
            imported: 1,
            skip: 3
        }
    ));
}

#[test]
fn skipping_more_than_there_is_fails() {
    let dir = tempfile::tempdir().unwrap();
    let error = importer()
        .skip(2)
        .run(dir.path().join("queue"), &b"{}"[..])
        .unwrap_err();
    assert!(matches!(
        error.cause,
        ImportCause::TooFewToSkip {
            records: 1,
            skip: 2
        }
    ));
}

#[test]
fn a_shells_output_is_named_with_the_way_to_print_json() {
    for text in [
        "[\n  {\n    op: 'i',\n    ts: Timestamp({ t: 1700000000, i: 5 })\n  }\n]\n",
        "{ _id: 1 }",
        "{ '$v': 2 }",
        r#"{ "ts" : Timestamp(1700000000, 5), "t" : NumberLong(1) }"#,
    ] {
        assert_refused(text.as_bytes(), "record 1,", "mongosh");
        assert_refused(text.as_bytes(), "record 1,", "EJSON.stringify");
    }
    let message = import(&br#"{"a":NaN}"#[..]).unwrap_err().to_string();
    assert!(!message.contains("shell"), "{message}");
}

#[test]
fn a_regex_that_was_read_before_the_input_proved_to_be_v1_fails_it() {
    let json = br#"{"r":{"$regex":"a","$options":""}} {"b":{"$binary":"AA==","$type":"00"}}"#;
    assert_refused(&json[..], "record 2,", "Extended JSON v1");
}
