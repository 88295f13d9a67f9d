//! The one retry loop. Every attempt is signed anew, with the credential of the moment.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method};
use parking_lot::Mutex;
use url::Url;

use super::address::Address;
use super::credential::{Credential, Signer};
use super::refusal::Refusal;
use super::request::{Failure, Origin, Reply, Request};
use super::transfer::{self, Sink, Trouble};
use crate::error::{ErrorKind, Result};
use crate::net::{Account, Backoff, Http, Patience, Setback};
use crate::store::rotation::Rotating;
use crate::store::{Contact, RequestCounts};

const API_VERSION: &str = "2023-11-03";
/// A credential that merely lacks a permission is looked up again at most this often.
const REST_AFTER_DENIAL: Duration = Duration::from_secs(5);
/// A new token, and then a new secret.
const MAX_RENEWALS: u32 = 2;
/// Escaped and with its SAS. A legal name that is not ASCII can pass it.
const MAX_COPY_SOURCE: usize = 2048;

#[derive(Clone)]
pub(super) struct Client {
    pub address: Arc<Address>,
    pub account: Arc<Account>,
    pub credential: Arc<Rotating<Credential>>,
    pub counts: Arc<Mutex<RequestCounts>>,
    pub contact: Arc<Mutex<Contact>>,
    pub patience: Patience,
    /// The credential has been seen to work on a hierarchical account, so an ACL explains a denial.
    pub under_acls: bool,
    http: Http,
}

impl Client {
    pub fn new(http: &Http, address: Address, credential: Rotating<Credential>) -> Client {
        Client {
            http: http.clone(),
            account: http.account(&address.blob),
            address: Arc::new(address),
            credential: Arc::new(credential),
            counts: Arc::default(),
            contact: Arc::default(),
            patience: Patience::ORDINARY,
            under_acls: false,
        }
    }

    pub async fn send(&self, request: &Request<'_>) -> Result<Reply, Failure> {
        self.send_into(request, &mut Sink::Whole).await
    }

    pub async fn send_into(&self, request: &Request<'_>, sink: &mut Sink<'_>) -> Result<Reply, Failure> {
        let url = self.address.url(request)?;
        let mut backoff = Backoff::new(self.patience);
        let (mut unsure, mut renewals) = (false, 0);
        loop {
            if let Some(delay) = self.account.delay() {
                tokio::time::sleep(delay).await;
            }
            let credential = self.credential.current();
            let signer = match credential.ready().await {
                Ok(signer) => signer,
                Err(error) => {
                    let is_refused = error.kind == ErrorKind::Denied && renewals < MAX_RENEWALS;
                    renewals += u32::from(is_refused);
                    if (is_refused && self.credential.has_successor(&credential, Duration::ZERO).await)
                        || (error.kind == ErrorKind::Unavailable && backoff.pause(Setback::Broken).await)
                    {
                        continue;
                    }
                    *self.contact.lock() =
                        if error.kind == ErrorKind::Denied { Contact::Refused } else { Contact::Unreachable };
                    return Err(Failure { unsure, ..error.into() });
                }
            };
            let missing = sink.missing();
            let (failure, setback) = match self.attempt(request, &url, &signer, sink, backoff.stall_limit()).await {
                Ok(reply) => return Ok(reply),
                Err(Trouble::Fatal(error)) => return Err(Failure { unsure, ..error.into() }),
                Err(Trouble::Lost { setback, cause, was_sent }) => {
                    unsure |= was_sent;
                    (self.address.unreachable(request, &cause).into(), Some(setback))
                }
                Err(Trouble::Refused(status, reply)) => {
                    let refusal = Refusal::new(status, &reply);
                    let setback = refusal.setback();
                    unsure |= setback == Some(Setback::Broken);
                    if renewals < MAX_RENEWALS && self.renew(&refusal, &signer, renewals).await {
                        renewals += 1;
                        continue;
                    }
                    (refusal.explain(self, request, &credential), setback)
                }
            };
            if sink.missing() < missing {
                backoff = Backoff::new(self.patience);
            }
            match setback {
                Some(setback) if backoff.pause(setback).await => tracing::debug!("trying again: {}", failure.error),
                Some(_) => {
                    *self.contact.lock() = Contact::Unreachable;
                    return Err(Failure { unsure, ..failure });
                }
                None => return Err(Failure { unsure, ..failure }),
            }
            self.counts.lock().retries += 1;
        }
    }

    async fn attempt(
        &self,
        request: &Request<'_>,
        url: &Url,
        signer: &Signer,
        sink: &mut Sink<'_>,
        stall_limit: Duration,
    ) -> Result<Reply, Trouble> {
        let (mut url, mut headers) = (url.clone(), request.headers.clone());
        headers.entry("x-ms-version").or_insert(HeaderValue::from_static(API_VERSION));
        if !matches!(request.method, Method::GET | Method::HEAD | Method::DELETE) {
            headers.insert("content-length", request.body.len().into());
        }
        sink.name_range(&mut headers);
        match request.source {
            Some(Origin::Copy(key)) => {
                signer.name_copy_source(&self.address.blob_url(key), &self.address.path(key), &mut headers);
                if headers["x-ms-copy-source"].len() > MAX_COPY_SOURCE {
                    let problem = format!("the address of {key:?} is too long for a copy on the server");
                    return Err(Trouble::Fatal(ErrorKind::Unsupported.because(problem)));
                }
            }
            Some(Origin::Rename(key)) => signer.name_rename_source(&self.address.escaped_path(key), &mut headers),
            None => {}
        }
        signer.authorize(&request.method, &mut url, &mut headers);
        let outgoing =
            http::Request::builder().method(&request.method).uri(String::from(url)).body(request.body.clone());
        let unsendable =
            |error| Trouble::Fatal(ErrorKind::Invalid.because(format!("the address cannot be sent: {error}")));
        let mut outgoing = outgoing.map_err(unsendable)?;
        *outgoing.headers_mut() = headers;

        self.counts.lock().add(request.billed);
        let missing = sink.missing();
        let outcome = transfer::exchange(&self.http, outgoing, sink, &self.account, stall_limit + request.work).await;
        let (mut received, mut is_throttled) = (missing - sink.missing(), false);
        match &outcome {
            Ok(reply) => {
                received += reply.body.len();
                *self.contact.lock() = Contact::Good;
            }
            Err(Trouble::Refused(status, reply)) => {
                is_throttled = matches!(status.as_u16(), 429 | 503);
                Refusal::new(*status, reply).contact().into_iter().for_each(|contact| *self.contact.lock() = contact);
            }
            Err(_) => {}
        }
        self.account.record_reply(is_throttled);
        let mut counts = self.counts.lock();
        counts.bytes_up += request.body.len() as u64;
        counts.bytes_down += received as u64;
        outcome
    }

    /// Whether a refused request is worth repeating with a newer token or secret.
    async fn renew(&self, refusal: &Refusal<'_>, signer: &Signer, renewals: u32) -> bool {
        if !refusal.concerns_credential() {
            return false;
        }
        let is_unrecognised = refusal.is_unauthenticated();
        if let (Credential::Entra(principal), Some(token)) = (&*signer.credential, &signer.token)
            && is_unrecognised
            && renewals == 0
        {
            principal.tokens.discard(token);
            return true;
        }
        let rest = if is_unrecognised { Duration::ZERO } else { REST_AFTER_DENIAL };
        self.credential.has_successor(&signer.credential, rest).await
    }
}
