//! Azure Blob and Data Lake Storage over their REST interfaces.
//!
//! Data always moves through the Blob endpoint. The DFS endpoint is used only on a hierarchical
//! account, for folders, renames and ACLs.

mod access;
mod address;
mod client;
mod commit;
mod copy;
mod credential;
mod delete;
mod hierarchy;
mod listing;
mod probe;
mod properties;
mod refusal;
mod request;
mod sas;
mod transfer;
mod upload;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use http::Method;

use super::rotation::{Loader, Rotating};
use super::{
    Arrivals, Capabilities, Change, Condition, Contact, ListRequest, Object, Page, Pinned, RequestCounts, Store, Upload,
};
use crate::error::{ErrorKind, Result};
use crate::net::{Http, Patience};
pub use address::Address;
use client::Client;
pub use credential::Credential;
pub use probe::Findings;
use request::{Reply, Request};
pub use sas::Sas;
use transfer::Sink;

pub struct Settings {
    pub address: Address,
    pub credential: Credential,
    /// `None` to find out.
    pub hierarchical: Option<bool>,
    /// Whether modes are the account's own permissions, rather than metadata.
    pub real_permissions: bool,
}

/// Clones share everything.
#[derive(Clone)]
pub struct Azure {
    client: Client,
    identity: Arc<str>,
    hierarchical: bool,
    /// Hierarchical, or not known to be flat.
    may_have_acls: bool,
    real_permissions: bool,
    /// Both are assumed until the service shows otherwise.
    seeks: Arc<AtomicBool>,
    batches: Arc<AtomicBool>,
}

impl Azure {
    pub async fn connect(http: &Http, settings: Settings, loader: Loader<Credential>) -> Result<(Azure, Findings)> {
        let Settings { address, credential, hierarchical, real_permissions } = settings;
        if let Some(folder) = address.prefix.strip_suffix('/') {
            Address { prefix: String::new(), ..address.clone() }.check_key(folder, false)?;
        }
        let mut client = Client::new(http, address, Rotating::new(Arc::new(credential), loader));
        client.patience = Patience::BRIEF;
        let mut findings = probe::prove(&client).await?;
        let hierarchical =
            if hierarchical.is_some() { hierarchical } else { probe::is_hierarchical(&client, &findings).await? };
        if hierarchical.is_none() {
            let advice = "if it has one, add --config lakemount.hierarchical=true";
            findings.notes.push(format!(
                "This credential cannot tell whether the account has a hierarchical namespace; {advice}."
            ));
        }
        let (hierarchical, may_have_acls) = (hierarchical.unwrap_or(false), hierarchical.unwrap_or(true));
        if real_permissions && !hierarchical {
            return Err(
                ErrorKind::Invalid.because("lakemount.real-permissions needs an account with a hierarchical namespace")
            );
        }
        (client.patience, client.under_acls) = (Patience::ORDINARY, hierarchical);
        let (identity, seeks, batches) =
            (client.address.identity().into(), AtomicBool::new(true), AtomicBool::new(true));
        Ok((
            Azure {
                client,
                identity,
                hierarchical,
                may_have_acls,
                real_permissions,
                seeks: seeks.into(),
                batches: batches.into(),
            },
            findings,
        ))
    }

    async fn head(&self, key: &str) -> Result<Option<Reply>> {
        match self.client.send(&Request::blob(Method::HEAD, key)).await {
            Err(failure) if matches!(failure.error.kind, ErrorKind::NotFound | ErrorKind::NotAFolder) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }
}

#[async_trait]
impl Store for Azure {
    fn identity(&self) -> &str {
        &self.identity
    }

    fn capabilities(&self) -> Capabilities {
        let access_varies_by_blob = match *self.client.credential.current() {
            Credential::Key(_) | Credential::Anonymous => false,
            Credential::Sas(_) => self.may_have_acls,
            // Even on a flat account, a role can carry a condition on paths or tags.
            Credential::Entra(_) => true,
        };
        Capabilities {
            hierarchical: self.hierarchical,
            seeks_in_listings: self.seeks.load(Ordering::Relaxed),
            batches_deletes: self.batches.load(Ordering::Relaxed),
            access_varies_by_blob,
            local: false,
        }
    }

    fn credential_epoch(&self) -> u64 {
        self.client.credential.epoch()
    }

    async fn reload_credential(&self) -> Result<bool> {
        let Some(credential) = self.client.credential.load_if_changed().await? else { return Ok(false) };
        let mut trial = self.client.clone();

        (trial.credential, trial.patience) = (Arc::new(Rotating::fixed(credential.clone())), Patience::BRIEF);
        (trial.under_acls, trial.contact) = (false, Arc::default());
        probe::prove(&trial).await?;
        self.client.credential.replace(credential);
        *self.client.contact.lock() = Contact::Good;
        self.batches.store(true, Ordering::Relaxed);
        Ok(true)
    }

    fn requests(&self) -> RequestCounts {
        *self.client.counts.lock()
    }

    fn condition(&self) -> Condition {
        let (kind, end) = match &*self.client.credential.current() {
            Credential::Anonymous => ("anonymous", None),
            Credential::Key(_) => ("key", None),
            Credential::Sas(sas) => ("sas", sas.expiry().map(|end| end.as_second())),
            Credential::Entra(_) => ("entra", None),
        };
        Condition { credential: Some(kind.into()), credential_expires: end, contact: *self.client.contact.lock() }
    }

    fn check_key(&self, key: &str) -> Result<()> {
        self.client.address.check_key(key, self.hierarchical)
    }

    async fn stat(&self, key: &str) -> Result<Option<Object>> {
        if self.check_key(key).is_err() {
            return Ok(None);
        }
        self.head(key).await?.map(|reply| properties::object(&reply, self.real_permissions)).transpose()
    }

    async fn find_commit(&self, key: &str, id: u128) -> Result<Option<Object>> {
        let reply = self.head(key).await?.filter(|reply| properties::has_commit_id(reply, id));
        reply.map(|reply| properties::object(&reply, self.real_permissions)).transpose()
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        self.list_page(request).await
    }

    async fn read_watched(&self, blob: Pinned<'_>, offset: u64, into: &mut [u8], arrived: Arrivals<'_>) -> Result<()> {
        if into.is_empty() {
            return Ok(());
        }
        let request = Request::blob(Method::GET, blob.key).expecting(Some(blob.object))?;
        let outcome = self.client.send_into(&request, &mut Sink::Range { offset, into, filled: 0, arrived }).await;
        outcome.map(drop).map_err(|failure| failure.pinned().error)
    }

    async fn put(&self, change: Change<'_>, data: Bytes) -> Result<Object> {
        self.put_blob(change, data).await
    }

    async fn upload(&self, key: &str, replaces: Option<&Object>, reuse: bool) -> Result<Arc<dyn Upload>> {
        Ok(Arc::new(upload::BlockUpload::begin(self, key, replaces, reuse).await?))
    }

    async fn append(&self, blob: Pinned<'_>, data: Bytes) -> Result<Object> {
        self.append_block(blob, data).await
    }

    async fn copy(&self, source: Pinned<'_>, change: Change<'_>) -> Result<Object> {
        self.copy_blob(source, change).await
    }

    async fn set_metadata(&self, change: Change<'_>) -> Result<Object> {
        self.replace_metadata(change).await
    }

    async fn create_folder(&self, change: Change<'_>) -> Result<Object> {
        self.make_folder(change).await
    }

    async fn delete(&self, blob: Pinned<'_>) -> Result<()> {
        self.delete_blob(blob).await
    }

    async fn delete_many(&self, blobs: &[Pinned<'_>]) -> Vec<Result<()>> {
        self.delete_blobs(blobs).await
    }

    async fn rename(&self, source: Pinned<'_>, to: &str, replaces: Option<&Object>) -> Result<Object> {
        self.rename_path(source, to, replaces).await
    }
}
