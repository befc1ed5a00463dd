//! Bearer tokens, and the tenants that each may write for.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytes;
use percent_encoding::percent_decode_str;
use ring::digest::{SHA256, digest};

pub enum Grant {
    AllTenants,
    Tenants(HashSet<String>),
}

impl Grant {
    pub fn allows_tenant(&self, tenant_id: &str) -> bool {
        match self {
            Grant::AllTenants => true,
            Grant::Tenants(tenant_ids) => tenant_ids.contains(tenant_id),
        }
    }
}

/// Keyed by each token's SHA-256, so that the time of a lookup reveals nothing about a token.
pub struct Tokens(HashMap<Vec<u8>, Grant>);

fn hash_token(token: &str) -> Vec<u8> {
    digest(&SHA256, token.as_bytes()).as_ref().into()
}

impl Tokens {
    /// No error quotes the file, since any word of a malformed line may be a token.
    pub fn load(path: &Path) -> Result<Tokens> {
        let tokens = File::open(path).map_err(Into::into).and_then(Tokens::parse);
        tokens.with_context(|| format!("cannot load the tokens from {path:?}"))
    }

    fn parse(file: impl Read) -> Result<Tokens> {
        let mut grants = HashMap::new();
        for (line, line_number) in io::read_to_string(DecodeReaderBytes::new(file))?
            .lines()
            .zip(1..)
        {
            let mut words = line
                .split_whitespace()
                .take_while(|word| !word.starts_with('#'));
            if let Some(token) = words.next() {
                let grant = parse_grant(token, words.collect())
                    .with_context(|| format!("line {line_number} is invalid"))?;
                let previous = grants.insert(hash_token(token), grant);
                ensure!(
                    previous.is_none(),
                    "line {line_number} repeats the token of an earlier line"
                );
            }
            ensure!(
                !line.contains('\r'),
                "line {line_number} has a carriage return in it: end lines with LF or CRLF"
            );
        }
        ensure!(!grants.is_empty(), "the file has no token");
        Ok(Tokens(grants))
    }

    /// `authorization` is the value of that header.
    pub fn find_grant(&self, authorization: &str) -> Option<&Grant> {
        let (scheme, token) = authorization.split_once(' ')?;
        self.0
            .get(&hash_token(token.trim()))
            .filter(|_| scheme.eq_ignore_ascii_case("Bearer"))
    }
}

fn parse_grant(token: &str, tenant_words: Vec<&str>) -> Result<Grant> {
    let is_token_character = |c: char| c.is_ascii_alphanumeric() || "-._~+/=".contains(c);
    ensure!(
        token.chars().all(is_token_character),
        "a token has only ASCII letters, digits and - . _ ~ + / ="
    );
    match tenant_words[..] {
        [] => bail!("follow the token with its tenants, or with * for all"),
        ["*"] => return Ok(Grant::AllTenants),
        _ => {}
    }
    let mut tenant_ids = HashSet::new();
    for word in tenant_words {
        ensure!(
            !word.contains(['*', ',', '"']),
            "separate tenants with spaces and no quotes, use * only by itself, and percent-encode these characters in an ID"
        );
        let tenant_id = percent_decode_str(word)
            .decode_utf8()
            .context("a tenant ID is not UTF-8")?;
        tenant_ids.insert(tenant_id.into());
    }
    Ok(Grant::Tenants(tenant_ids))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encodings_and_line_endings_give_the_same_grants() {
        let text = "secret caf%C3%A9\tzürich  # two tenants\r\n\r\n# comment\r\nother *";
        let utf16 = Vec::from_iter(
            format!("\u{feff}{text}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes),
        );
        for bytes in [
            text.into(),
            text.replace('\r', "").into(),
            format!("\u{feff}{text}").into(),
            utf16,
        ] {
            let tokens = Tokens::parse(&bytes[..]).unwrap();
            let grant = tokens.find_grant("bearer secret").unwrap();
            assert_eq!(
                ["café", "zürich", "two"].map(|id| grant.allows_tenant(id)),
                [true, true, false]
            );
            assert!(
                tokens
                    .find_grant("Bearer other")
                    .unwrap()
                    .allows_tenant("any")
            );
            assert!(
                tokens.find_grant("Basic secret").is_none()
                    && tokens.find_grant("Bearer #").is_none()
            );
        }
    }

    #[test]
    fn errors_name_the_cause_and_no_token() {
        for (bytes, expected) in [
            (&b"# none"[..], "has no token"),
            (b"secret", "line 1 is invalid: follow the token"),
            (b"secret a\nsecret b", "line 2 repeats"),
            (b"secret: a", "a token has only"),
            (b"secret a,b", "separate tenants with spaces"),
            (b"secret a *", "use * only by itself"),
            (b"other a\rsecret b", "carriage return"),
            (b"secret caf\xe9", "UTF-8"),
        ] {
            let message = format!("{:#}", Tokens::parse(bytes).err().unwrap());
            assert!(
                message.contains(expected) && !message.contains("secret"),
                "{message}"
            );
        }
    }
}
