//! Recognising what MongoDB's shells print, which looks like JSON and is JavaScript.

pub(super) const ADVICE: &str = "this looks like the output of mongosh or the mongo shell, which is \
    not JSON; print it with EJSON.stringify(documents, null, 0, { relaxed: false }), or use mongoexport";

/// Whether `text`, where JSON stopped making sense, starts with a key without quotes, a string in
/// single quotes, or a call such as `ObjectId(`.
pub(super) fn is_shell_syntax(text: &[u8]) -> bool {
    let is_name = |byte: &&u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$');
    match text.iter().take_while(is_name).count() {
        0 => text.starts_with(b"'"),
        len => matches!(text.get(len), Some(b':' | b'(')),
    }
}
