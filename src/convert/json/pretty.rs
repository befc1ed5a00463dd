//! Indenting compact JSON, as `bsondump --pretty` does.

pub(super) fn indent(compact: &[u8], out: &mut Vec<u8>) {
    let new_line = |out: &mut Vec<u8>, depth| {
        out.push(b'\n');
        out.extend(std::iter::repeat_n(b'\t', depth));
    };
    let mut bytes = compact.iter().copied().peekable();
    let (mut depth, mut in_string) = (0, false);
    while let Some(byte) = bytes.next() {
        if !in_string && matches!(byte, b'}' | b']') {
            depth -= 1;
            new_line(out, depth);
        }
        out.push(byte);
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => out.extend(bytes.next()),
            _ if in_string => {}
            b':' => out.push(b' '),
            b',' => new_line(out, depth),
            b'{' | b'[' => match bytes.next_if(|next| matches!(next, b'}' | b']')) {
                Some(close) => out.push(close),
                None => {
                    depth += 1;
                    new_line(out, depth);
                }
            },
            _ => {}
        }
    }
}
