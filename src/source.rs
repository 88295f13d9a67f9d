//! From what people paste to a live store: source URLs, Hadoop settings and their credentials.
//!
//! Only `connect` sends anything. No message from here repeats text that could be a secret.

mod address;
mod azure;
mod config;
mod config_file;
mod connect;
#[cfg(test)]
mod fuzz;
mod identity;
mod keys;
mod route;
mod s3;
#[cfg(test)]
mod tests;

pub use address::{Container, Source};
pub use config::Config;
pub use connect::{Connection, Resolver, connect};
pub use identity::identity;
pub use keys::{AUTH_KINDS, is_secret};
pub use route::{Route, route};

pub use crate::net::Http;
pub use crate::store::RequestCounts;

use crate::error::{Error, ErrorKind};
use crate::store::prefix;

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::Invalid.because(message)
}

/// Drops the blanks and the pair of quotes that come along with a paste.
fn tidy(text: &str) -> &str {
    fn trim(text: &str) -> &str {
        text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'))
    }
    let text = trim(text);
    let quotes = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’'), ('`', '`')];
    quotes.iter().find_map(|&(open, close)| text.strip_prefix(open)?.strip_suffix(close)).map_or(text, trim)
}

/// The first `<directory-id>` or the like that was copied from a tutorial and never filled in.
fn placeholder(text: &str) -> Option<&str> {
    let rest = &text[text.find('<')?..];
    let found = &rest[..=rest.find('>')?];
    let is_wordy = |c: char| c.is_ascii_alphabetic() || "<>-_ ".contains(c);
    ((4..=60).contains(&found.len()) && found.chars().all(is_wordy)).then_some(found)
}
