//! Carries `object_store`'s requests over the shared client, and mends two things on the way back.
//!
//! The library repeats error bodies, which quote keys and tokens, so it is never shown one. And it
//! fails a whole listing on one odd name, so it is shown each name in base64.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use object_store::path::Path;
use parking_lot::Mutex;

use crate::error::{Error, ErrorKind};
use crate::net::{Fault, Http, Setback, excerpt, header, payload};
use crate::store::Contact;
use crate::store::xml::{Tag, Tags, unescape};

#[derive(Clone)]
pub(super) struct Wire(pub Http);

impl fmt::Debug for Wire {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Wire")
    }
}

/// Rides along with one attempt, and brings back why it failed.
#[derive(Clone)]
pub(super) struct Call {
    is_listing: bool,
    refusal: Arc<Mutex<Option<Refusal>>>,
}

#[derive(Default)]
pub(super) struct Refusal {
    /// Zero if no reply came.
    pub status: u16,
    /// S3's error code, or why no reply came.
    pub code: String,
    pub request_id: String,
    /// Where the service says that the bucket is.
    pub region: Option<String>,
    pub setback: Option<Setback>,
}

impl Call {
    pub fn new(is_listing: bool) -> Call {
        Call { is_listing, refusal: Arc::default() }
    }

    pub fn extensions(&self) -> http::Extensions {
        let mut extensions = http::Extensions::new();
        extensions.insert(self.clone());
        extensions
    }

    pub fn refusal(&self) -> Refusal {
        self.refusal.lock().take().unwrap_or_else(|| Refusal { status: 200, ..Refusal::default() })
    }
}

impl HttpConnector for Wire {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Wire {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let call = request.extensions().get::<Call>().cloned().unwrap_or_else(|| Call::new(false));
        let failed = |fault| HttpError::new(HttpErrorKind::Unknown, fault);
        let lost = |fault: Fault| {
            *call.refusal.lock() = Some(Refusal::lost(Setback::Broken, fault.cause.clone()));
            failed(fault)
        };
        let request = request.map(|body| payload(body.as_bytes().cloned().unwrap_or_default()));
        let (mut head, body) = self.0.send(request).await.map_err(lost)?.into_parts();
        if head.status.is_success() && !call.is_listing {
            return Ok(HttpResponse::from_parts(head, HttpResponseBody::new(body.map_err(failed))));
        }
        let body = body.collect().await.map_err(lost)?.to_bytes();
        let text = String::from_utf8_lossy(&body);
        head.headers.remove("content-length");
        if head.status.is_success() {
            return Ok(HttpResponse::from_parts(head, disguise_names(&text).into()));
        }
        let element = |wanted| {
            Tags::new(&text).find_map(|tag| match tag {
                Tag::Open { name, text, .. } if name == wanted => Some(text),
                _ => None,
            })
        };
        let region = header(&head.headers, "x-amz-bucket-region").or_else(|| element("Region"));
        *call.refusal.lock() = Some(Refusal {
            status: head.status.as_u16(),
            code: excerpt(element("Code").unwrap_or_default()),
            request_id: excerpt(header(&head.headers, "x-amz-request-id").unwrap_or("unknown")),
            region: region.filter(|region| super::is_region(region)).map(str::to_owned),
            setback: Setback::of(head.status, &head.headers),
        });
        Ok(HttpResponse::from_parts(head, String::new().into()))
    }
}

fn disguise_names(listing: &str) -> String {
    let disguise = |piece: &str| match piece.split_once('>') {
        Some((tag @ ("Key" | "Prefix"), name)) => format!("{tag}>{}", BASE64_URL_SAFE_NO_PAD.encode(&*unescape(name))),
        _ => piece.to_owned(),
    };
    listing.split('<').map(disguise).collect::<Vec<_>>().join("<")
}

pub(super) fn exact_name(disguised: &Path) -> Option<String> {
    String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(disguised.as_ref()).ok()?).ok()
}

impl Refusal {
    pub fn lost(setback: Setback, cause: String) -> Refusal {
        Refusal { code: cause, setback: Some(setback), ..Refusal::default() }
    }

    /// An expired session is a 400, and to a HEAD it comes without a code.
    pub fn concerns_credential(&self) -> bool {
        matches!(self.status, 400 | 401 | 403)
    }

    /// What it says of the service, once it is the last attempt's.
    pub fn contact(&self) -> Contact {
        match self.code.as_str() {
            _ if self.setback.is_some() => Contact::Unreachable,
            "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken" | "InvalidToken" => Contact::Refused,
            _ => Contact::Good,
        }
    }

    pub fn explain(self, subject: &str, has_keys: bool) -> Error {
        use ErrorKind::*;
        let Refusal { status, code, request_id, setback, .. } = self;
        let (kind, problem) = match (status, code.as_str()) {
            (0, _) => {
                return Unavailable
                    .because(format!("cannot reach {subject:?} ({code}); check --endpoint and the network"));
            }
            _ if setback.is_some() => (Unavailable, "is out of reach: the service is overloaded or failing; try later"),
            (200, _) => (Other, "gave a reply that cannot be read; check that the endpoint is S3"),
            (_, "NoSuchBucket") => (Other, "is in a bucket that does not exist; check its name"),
            (_, "InvalidObjectState") => (Archived, "is archived; restore it first"),
            (404 | 412 | 416, _) => (Changed, "has been changed or deleted by another client"),
            (401 | 403, _) if !has_keys => (Denied, "is not public; give fs.s3a.access.key and fs.s3a.secret.key"),
            (_, "InvalidAccessKeyId") => (Denied, "was refused: the access key is unknown; check fs.s3a.access.key"),
            (_, "SignatureDoesNotMatch") => (Denied, "was refused: the secret key is wrong; check fs.s3a.secret.key"),
            (_, "ExpiredToken" | "InvalidToken") => {
                (Denied, "was refused: the session has ended; renew fs.s3a.session.token")
            }
            (_, "RequestTimeTooSkewed") => (Denied, "was refused: this machine's clock is wrong; set it right"),
            (401 | 403, _) => (Denied, "was refused; the keys need s3:GetObject and s3:ListBucket"),
            (301 | 307, _) => (Other, "is in another region; check --endpoint and fs.s3a.endpoint.region"),
            _ => (Other, "was refused by the service"),
        };
        kind.because(format!("{subject:?} {problem} ({status} {code}, request id {request_id})"))
    }
}
