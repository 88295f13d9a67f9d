//! Amazon S3 and its likes, read-only, through `object_store`.

mod wire;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use tokio::time::timeout;
use url::Url;

use super::counters::Billed;
use super::rotation::{Loader, Rotating};
use super::{
    Arrivals, Capabilities, Change, Condition, Contact, Details, ListRequest, Listed, Object, ObjectKind, Page, Pinned,
    RequestCounts, Store, Upload,
};
use crate::error::{ErrorKind, Result};
use crate::net::{Backoff, Http, Patience, Secret, Setback};
use wire::{Call, Refusal, Wire};

const MAX_NAME: usize = 1024;
const MAX_PAGE: usize = 1000;
const FIRST_REGION: &str = "us-east-1";
const REST_AFTER_DENIAL: Duration = Duration::from_secs(1);

pub struct Settings {
    pub bucket: String,
    /// Empty, or the mounted folder and a slash.
    pub prefix: String,
    /// `None` for Amazon's own.
    pub endpoint: Option<Url>,
    /// `None` to find out.
    pub region: Option<String>,
    pub keys: Option<Keys>,
}

#[derive(PartialEq)]
pub struct Keys {
    pub access: Secret,
    pub secret: Secret,
    pub session: Option<Secret>,
}

pub struct S3 {
    bucket: String,
    prefix: String,
    endpoint: Option<Url>,
    region: Mutex<String>,
    identity: String,
    wire: Wire,
    keys: Rotating<Option<Keys>>,
    counts: Mutex<RequestCounts>,
    contact: Mutex<Contact>,
    no_details: Arc<Details>,
}

impl S3 {
    /// Also says whether the credential can list.
    pub async fn connect(http: &Http, settings: Settings, loader: Loader<Option<Keys>>) -> Result<(S3, bool)> {
        let Settings { bucket, prefix, endpoint, region, keys } = settings;
        let service = endpoint.clone().unwrap_or_else(|| Url::parse("https://s3.amazonaws.com").expect("it is a URL"));
        let store = S3 {
            identity: format!("{}/{bucket}/{prefix}", service.as_str().trim_end_matches('/')),
            wire: Wire(http.clone()),
            region: region.unwrap_or_else(|| FIRST_REGION.to_owned()).into(),
            keys: Rotating::new(Arc::new(keys), loader),
            counts: Mutex::default(),
            contact: Mutex::default(),
            no_details: Arc::default(),
            bucket,
            prefix,
            endpoint,
        };
        let can_list = store.prove(&store.keys).await?;
        Ok((store, can_list))
    }

    async fn prove(&self, keys: &Rotating<Option<Keys>>) -> Result<bool> {
        let request = ListRequest { limit: Some(1), ..ListRequest::default() };
        match self.list_page(&request, keys, Patience::BRIEF).await {
            // S3 denies a missing name to whoever may not list, so nothing more can be found out.
            Err(refusal) if refusal.code == "AccessDenied" && keys.current().is_some() => Ok(false),
            outcome => {
                outcome.map(|_| true).map_err(|refusal| refusal.explain(&self.identity, keys.current().is_some()))
            }
        }
    }

    /// Cheap, as the connections are the wire's.
    fn client(&self, keys: &Option<Keys>) -> object_store::Result<AmazonS3> {
        let builder = AmazonS3Builder::new()
            .with_bucket_name(&self.bucket)
            .with_region(self.region.lock().clone())
            .with_http_connector(self.wire.clone())
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
        let builder = match &self.endpoint {
            Some(endpoint) => builder.with_endpoint(endpoint.as_str().trim_end_matches('/')),
            // A dot would not match the certificate.
            None => builder.with_virtual_hosted_style_request(!self.bucket.contains('.')),
        };
        // With no keys at all, the library would go and ask a metadata service.
        let Some(keys) = keys else {
            return builder.with_access_key_id("").with_secret_access_key("").with_skip_signature(true).build();
        };
        let builder = builder.with_access_key_id(keys.access.expose()).with_secret_access_key(keys.secret.expose());
        keys.session.iter().fold(builder, |builder, token| builder.with_token(token.expose())).build()
    }

    /// After an attempt has failed: waits for the next, or gives the reason why there is none.
    async fn recover(
        &self,
        refusal: Refusal,
        used: &Arc<Option<Keys>>,
        keys: &Rotating<Option<Keys>>,
        backoff: &mut Backoff,
    ) -> Result<(), Refusal> {
        let region = refusal.region.clone().filter(|region| *region != *self.region.lock());
        let setback = match region {
            Some(region) => {
                *self.region.lock() = region;
                Some(Setback::Broken)
            }
            None if refusal.concerns_credential() && keys.has_successor(used, REST_AFTER_DENIAL).await => {
                Some(Setback::Broken)
            }
            None => refusal.setback,
        };
        match setback {
            Some(setback) if backoff.pause(setback).await => self.counts.lock().retries += 1,
            _ => {
                *self.contact.lock() = refusal.contact();
                return Err(refusal);
            }
        }
        Ok(())
    }

    async fn send<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        (billed, keys): (Billed, &Rotating<Option<Keys>>),
        backoff: &mut Backoff,
        attempt: impl Fn(AmazonS3, http::Extensions) -> F,
    ) -> Result<T, Refusal> {
        loop {
            self.counts.lock().add(billed);
            let (used, call) = (keys.current(), Call::new(billed == Billed::List));
            let outcome =
                timeout(backoff.stall_limit(), async { attempt(self.client(&used)?, call.extensions()).await });
            let refusal = match outcome.await {
                Ok(Ok(answer)) => {
                    *self.contact.lock() = Contact::Good;
                    return Ok(answer);
                }
                Ok(Err(_)) => call.refusal(),
                Err(_) => Refusal::lost(Setback::Stalled, "no answer".to_owned()),
            };
            self.recover(refusal, &used, keys, backoff).await?;
        }
    }

    async fn list_page(
        &self,
        request: &ListRequest,
        keys: &Rotating<Option<Keys>>,
        patience: Patience,
    ) -> Result<Page, Refusal> {
        let prefix = &format!("{}{}", self.prefix, request.prefix);
        let list = |client: AmazonS3, extensions| async move {
            let options = PaginatedListOptions {
                delimiter: (!request.recursive).then_some("/".into()),
                max_keys: Some(request.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE)),
                page_token: request.marker.clone(),
                extensions,
                offset: None,
            };
            client.list_paginated(Some(prefix.as_str()).filter(|prefix| !prefix.is_empty()), options).await
        };
        let page = self.send((Billed::List, keys), &mut Backoff::new(patience), list).await?;
        let folders = page.result.common_prefixes.iter().map(|path| (path, None));
        let entries = folders.chain(page.result.objects.iter().map(|meta| (&meta.location, Some(meta)))).filter_map(
            |(path, meta)| {
                let key = wire::exact_name(path)?.strip_prefix(&self.prefix).filter(|key| !key.is_empty())?.to_owned();
                Some(Listed { object: meta.map(|meta| self.object(meta, key.ends_with('/'))), key })
            },
        );
        let mut entries: Vec<Listed> = entries.collect();
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(Page { entries, next: page.page_token })
    }

    fn object(&self, meta: &ObjectMeta, is_folder: bool) -> Object {
        Object {
            version: meta.e_tag.as_deref().unwrap_or_default().trim_matches('"').into(),
            size: meta.size,
            // Headers have no finer time, and a listing must agree with them.
            modified: SystemTime::UNIX_EPOCH + Duration::from_secs(meta.last_modified.timestamp().max(0) as u64),
            kind: if is_folder { ObjectKind::Folder } else { ObjectKind::Block },
            details: self.no_details.clone(),
        }
    }

    fn path(&self, key: &str) -> Result<Path> {
        let name = format!("{}{key}", self.prefix);
        if name.len() > MAX_NAME {
            return Err(
                ErrorKind::NameTooLong.because(format!("the name {key:?} makes a path longer than S3's 1,024 bytes"))
            );
        }
        let path = Path::parse(&name).ok().filter(|path| path.as_ref() == name && !key.is_empty());
        path.ok_or_else(|| {
            ErrorKind::Invalid
                .because(format!("the name {key:?} has an empty or a dotted part, or a control character"))
        })
    }

    fn explain(&self, refusal: Refusal, key: &str) -> crate::error::Error {
        refusal.explain(&format!("{}{key}", self.identity), self.keys.current().is_some())
    }
}

/// It becomes part of a host name.
pub fn is_region(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn read_only<T>() -> Result<T> {
    Err(ErrorKind::ReadOnly.because("S3 sources are read-only"))
}

#[async_trait]
impl Store for S3 {
    fn identity(&self) -> &str {
        &self.identity
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { access_varies_by_blob: true, ..Capabilities::default() }
    }

    fn credential_epoch(&self) -> u64 {
        self.keys.epoch()
    }

    async fn reload_credential(&self) -> Result<bool> {
        let Some(keys) = self.keys.load_if_changed().await? else { return Ok(false) };
        self.prove(&Rotating::fixed(keys.clone())).await?;
        self.keys.replace(keys);
        Ok(true)
    }

    fn condition(&self) -> Condition {
        Condition { contact: *self.contact.lock(), ..Condition::default() }
    }

    fn requests(&self) -> RequestCounts {
        *self.counts.lock()
    }

    fn check_key(&self, key: &str) -> Result<()> {
        self.path(key).map(drop)
    }

    async fn stat(&self, key: &str) -> Result<Option<Object>> {
        let Ok(path) = &self.path(key) else { return Ok(None) };
        let head = |client: AmazonS3, extensions| async move {
            client.get_opts(path, GetOptions { head: true, extensions, ..GetOptions::default() }).await
        };
        match self.send((Billed::Other, &self.keys), &mut Backoff::new(Patience::ORDINARY), head).await {
            Ok(found) => Ok(Some(self.object(&found.meta, false))),
            Err(refusal) if refusal.status == 404 => Ok(None),
            Err(refusal) => Err(self.explain(refusal, key)),
        }
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        self.list_page(request, &self.keys, Patience::ORDINARY)
            .await
            .map_err(|refusal| self.explain(refusal, &request.prefix))
    }

    async fn read_watched(
        &self,
        blob: Pinned<'_>,
        mut offset: u64,
        mut into: &mut [u8],
        _: Arrivals<'_>,
    ) -> Result<()> {
        let (path, mut backoff) = (&self.path(blob.key)?, Backoff::new(Patience::ORDINARY));
        let explain = |refusal| self.explain(refusal, blob.key);
        while !into.is_empty() {
            let range = &(offset..offset + into.len() as u64);
            let get = |client: AmazonS3, extensions| async move {
                let if_match = Some(format!("\"{}\"", blob.object.version));
                client
                    .get_opts(
                        path,
                        GetOptions { if_match, range: Some(range.clone().into()), extensions, ..GetOptions::default() },
                    )
                    .await
            };
            let reply = self.send((Billed::Read, &self.keys), &mut backoff, get).await.map_err(explain)?;
            // Not every service that speaks S3 honours the condition.
            if self.object(&reply.meta, false).version != blob.object.version {
                return Err(explain(Refusal { status: 412, ..Refusal::default() }));
            }
            let mut body = reply.into_stream();
            while let Ok(Some(Ok(chunk))) = timeout(backoff.stall_limit(), body.next()).await
                && let Some(place) = into.split_off_mut(..chunk.len())
            {
                place.copy_from_slice(&chunk);
                offset += chunk.len() as u64;
                self.counts.lock().bytes_down += chunk.len() as u64;
                backoff = Backoff::new(Patience::ORDINARY);
            }
            if !into.is_empty() {
                let cut = Refusal::lost(Setback::Broken, "the reply was cut".to_owned());
                self.recover(cut, &self.keys.current(), &self.keys, &mut backoff).await.map_err(explain)?;
            }
        }
        Ok(())
    }

    async fn put(&self, _: Change<'_>, _: Bytes) -> Result<Object> {
        read_only()
    }

    async fn upload(&self, _: &str, _: Option<&Object>, _: bool) -> Result<Arc<dyn Upload>> {
        read_only()
    }

    async fn append(&self, _: Pinned<'_>, _: Bytes) -> Result<Object> {
        read_only()
    }

    async fn copy(&self, _: Pinned<'_>, _: Change<'_>) -> Result<Object> {
        read_only()
    }

    async fn set_metadata(&self, _: Change<'_>) -> Result<Object> {
        read_only()
    }

    async fn create_folder(&self, _: Change<'_>) -> Result<Object> {
        read_only()
    }

    async fn delete(&self, _: Pinned<'_>) -> Result<()> {
        read_only()
    }

    async fn rename(&self, _: Pinned<'_>, _: &str, _: Option<&Object>) -> Result<Object> {
        read_only()
    }
}
