//! What every caller of a cloud service shares: one HTTP client, and one token per identity.

mod account;
mod backoff;
mod dial;
mod exchange;
mod fault;
mod identity;
mod pool;
mod secret;
#[cfg(test)]
mod tests;
mod tokens;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::uri::{Authority, Scheme};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::timeout;
use url::{Host, Url};

use crate::error::{ErrorKind, Result};
pub use account::Account;
pub use backoff::{Backoff, Patience, Setback};
pub use exchange::{Body, Payload};
pub use fault::{Fault, Stage};
pub use identity::{Identity, Proof, Token};
use pool::Pool;
pub use secret::Secret;
pub use tokens::TokenSource;

const REACHED_WITHIN: Duration = Duration::from_secs(8);
/// Many times the largest token, secret or page of secrets.
const MAX_JSON: usize = 16 << 20;
const QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH: &AsciiSet = &QUERY.remove(b'/').remove(b'$');

/// Connections and tokens, which belong to one runtime. Make one with `default`; clones share it.
#[derive(Clone, Default)]
pub struct Http(Arc<Shared>);

#[derive(Default)]
struct Shared {
    pools: Mutex<HashMap<(Scheme, Authority), Arc<Pool>>>,
    accounts: Mutex<HashMap<String, Arc<Account>>>,
    tokens: tokens::Tokens,
}

impl Http {
    /// Sends a request to its absolute address. It follows no redirect, and moves only while it is polled.
    pub async fn send(&self, mut request: Request<Payload>) -> Result<Response<Body>, Fault> {
        let address = request.uri().clone();
        let (Some(scheme), Some(authority), Some(path)) =
            (address.scheme(), address.authority(), address.path_and_query())
        else {
            return Err(Stage::Connection.fault("the address names no host"));
        };
        let new_pool = || Pool::new(dial::Route::to(address.clone()));
        let pool = self.0.pools.lock().entry((scheme.clone(), authority.clone())).or_insert_with(new_pool).clone();
        let headers = request.headers_mut();
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("lakemount/", env!("CARGO_PKG_VERSION"))));
        headers.insert(HOST, HeaderValue::from_str(authority.as_str()).expect("an authority is ASCII"));
        match pool.route.relay() {
            Some(proxy) => headers.extend(proxy.basic_auth().map(|value| (PROXY_AUTHORIZATION, value.clone()))),
            None => *request.uri_mut() = Uri::from(path.clone()),
        }
        exchange::send(pool, request).await
    }

    /// Sends one request with no credential, the way that real ones go. Any reply will do, and gives the service's time.
    pub async fn reach(&self, url: &Url) -> Result<Option<SystemTime>, Fault> {
        let request = Request::head(url.as_str()).body(Payload::default());
        let reply = self.send(request.map_err(|error| Stage::Dns.caused_by(&error))?);
        let reply = timeout(REACHED_WITHIN, reply).await.map_err(|_| Stage::Exchange.fault("no answer"))??;
        Ok(header(reply.headers(), "date").and_then(|date| httpdate::parse_http_date(date).ok()))
    }

    /// Sends a small request that is safe to repeat. A reply that is not JSON comes back as null.
    /// `passing` are statuses that, from this service, also mean "try again".
    pub async fn ask_for_json(
        &self,
        request: http::Result<Request<Bytes>>,
        passing: &[u16],
    ) -> Result<(StatusCode, serde_json::Value)> {
        let request = request.map_err(|error| ErrorKind::Invalid.because(error.to_string()))?;
        let host = request.uri().authority().map_or("", Authority::as_str);
        let mut backoff = Backoff::new(Patience::BRIEF);
        loop {
            let exchange = async {
                let (head, body) = self.send(request.clone().map(payload)).await?.into_parts();
                let body = Limited::new(body, MAX_JSON).collect().await;
                let body = body.map_err(|error| Stage::Exchange.caused_by(&*error))?.to_bytes();
                let own = passing.contains(&head.status.as_u16()).then_some(Setback::Broken);
                Ok((head.status, own.or(Setback::of(head.status, &head.headers)), body))
            };
            let outcome = timeout(backoff.stall_limit(), exchange).await;
            let (setback, cause) = match outcome.unwrap_or_else(|_| Err(Stage::Exchange.fault("no answer"))) {
                Ok((status, None, body)) => return Ok((status, serde_json::from_slice(&body).unwrap_or_default())),
                Ok((status, Some(setback), _)) => (setback, format!("{host} keeps answering {status}")),
                Err(fault) => (Setback::Broken, format!("cannot reach {host} ({fault})")),
            };
            if !backoff.pause(setback).await {
                return Err(ErrorKind::Unavailable.because(cause));
            }
        }
    }

    pub fn account(&self, endpoint: &Url) -> Arc<Account> {
        self.0.accounts.lock().entry(endpoint.to_string()).or_default().clone()
    }
}

pub fn payload(bytes: Bytes) -> Payload {
    Full::new(bytes).boxed()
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

pub fn encode_path(path: &str) -> impl std::fmt::Display {
    utf8_percent_encode(path, PATH)
}

/// Also a form body. A space becomes `%20`, as signatures need.
pub fn encode_query<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let encode = |(name, value)| format!("{}={}", utf8_percent_encode(name, QUERY), utf8_percent_encode(value, QUERY));
    pairs.into_iter().map(encode).collect::<Vec<_>>().join("&")
}
