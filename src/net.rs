//! What every caller of a cloud service shares: one HTTP client, and one token per identity.

mod account;
mod backoff;
mod identity;
mod reach;
mod secret;
mod tokens;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::{Host, Url};

use crate::error::{ErrorKind, Result};
pub use account::Account;
pub use backoff::{Backoff, Patience, Setback};
pub use identity::{Identity, Proof, Token};
pub use reach::{Stage, Unreached};
pub use secret::Secret;
pub use tokens::TokenSource;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Below the minute after which Azure's front ends drop an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
const IDLE_PER_HOST: usize = 512;
/// Each piece of a blob's metadata is a header.
const MAX_HEADERS: usize = 1024;
const QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH: &AsciiSet = &QUERY.remove(b'/').remove(b'$');

/// One pool of connections and tokens. Make one per process with `default`; clones share it.
#[derive(Clone, Default)]
pub struct Http(Arc<Pools>);

/// Each client is built on first use, as reading the system's CAs takes a while.
#[derive(Default)]
struct Pools {
    public: OnceLock<Result<reqwest::Client>>,
    loopback_tls: OnceLock<Result<reqwest::Client>>,
    nearby: OnceLock<Result<reqwest::Client>>,
    accounts: Mutex<HashMap<String, Arc<Account>>>,
    tokens: tokens::Tokens,
}

impl Http {
    /// The client for `url`. This machine and its metadata service are never reached through a proxy.
    pub fn client(&self, url: &Url) -> Result<reqwest::Client> {
        let (is_nearby, is_tls) = (is_loopback(url) || is_link_local(url), url.scheme() == "https");
        let slot = match (is_nearby, is_tls) {
            (false, _) => &self.0.public,
            (true, true) => &self.0.loopback_tls,
            (true, false) => &self.0.nearby,
        };
        let build = || {
            // ring needs no CMake to build. Installing fails only if a provider is there already.
            #[allow(deprecated)]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let mut builder = reqwest::Client::builder()
                .user_agent(concat!("lakemount/", env!("CARGO_PKG_VERSION")))
                .http1_only()
                .http1_max_headers(MAX_HEADERS)
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                .pool_idle_timeout(IDLE_TIMEOUT)
                .pool_max_idle_per_host(IDLE_PER_HOST);
            if is_nearby {
                builder = if is_tls { builder.no_proxy() } else { builder.no_proxy().tls_certs_only([]) };
            }
            builder.build().map_err(|error| {
                let cause = explain(error);
                ErrorKind::Other
                    .because(format!("cannot set up TLS: {cause}; install ca-certificates or set SSL_CERT_FILE"))
            })
        };
        slot.get_or_init(build).clone()
    }

    pub fn account(&self, endpoint: &Url) -> Arc<Account> {
        self.0.accounts.lock().entry(endpoint.to_string()).or_default().clone()
    }
}

/// Sends a small request that is safe to repeat. A reply that is not JSON comes back as null.
/// `passing` are statuses that, from this service, also mean "try again".
pub async fn ask_for_json(
    request: reqwest::RequestBuilder,
    passing: &[u16],
) -> Result<(StatusCode, serde_json::Value)> {
    let (client, request) = request.build_split();
    let request = request.map_err(|error| ErrorKind::Invalid.because(explain(error)))?;
    let host = request.url().authority();
    let mut backoff = Backoff::new(Patience::BRIEF);
    loop {
        let mut attempt = request.try_clone().expect("the body is in memory");
        *attempt.timeout_mut() = Some(backoff.stall_limit());
        let exchange = async {
            let response = client.execute(attempt).await?;
            let status = response.status();
            let own = passing.contains(&status.as_u16()).then_some(Setback::Broken);
            Ok((status, own.or(Setback::of(status, response.headers())), response.bytes().await?))
        };
        let outcome: reqwest::Result<_> = exchange.await;
        let (setback, cause) = match outcome {
            Ok((status, None, body)) => return Ok((status, serde_json::from_slice(&body).unwrap_or_default())),
            Ok((status, Some(setback), _)) => (setback, format!("{host} keeps answering {status}")),
            Err(error) => (Setback::Broken, format!("cannot reach {host} ({})", explain(error))),
        };
        if !backoff.pause(setback).await {
            return Err(ErrorKind::Unavailable.because(cause));
        }
    }
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}

/// A server's words, made short and safe for a log or a terminal.
pub fn excerpt(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(300).collect()
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

pub fn is_link_local(url: &Url) -> bool {
    matches!(url.host(), Some(Host::Ipv4(address)) if address.is_link_local())
}

/// The innermost cause of a failed request. The outer layers would name the URL, and so a SAS.
pub fn explain(error: reqwest::Error) -> String {
    innermost(&error.without_url())
}

pub fn innermost(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |cause| cause.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}

pub fn encode_path(path: &str) -> impl std::fmt::Display {
    utf8_percent_encode(path, PATH)
}

/// Also a form body. A space becomes `%20`, as signatures need.
pub fn encode_query<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let encode = |(name, value)| format!("{}={}", utf8_percent_encode(name, QUERY), utf8_percent_encode(value, QUERY));
    pairs.into_iter().map(encode).collect::<Vec<_>>().join("&")
}
