//! A workspace's DBFS root: its store, with `mnt` and `Volumes` as symlinks that need no network.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;

use super::tree::{BRANCHES, Tree};
use crate::error::{ErrorKind, Result};
use crate::store::{
    Arrivals, Capabilities, Change, Details, ListRequest, Listed, Object, ObjectKind, Page, Pinned, Store, Upload,
};

pub struct DbfsRoot {
    store: Arc<dyn Store>,
    /// Each link and its target. They hide any blobs of their names, so that no writer can redirect them.
    links: BTreeMap<&'static str, (Object, Vec<u8>)>,
}

impl DbfsRoot {
    pub fn new(store: Arc<dyn Store>, tree: &Tree) -> Self {
        let metadata = [("is_symlink".to_owned(), "true".to_owned())].into();
        let details = Arc::new(Details { metadata, ..Details::default() });
        let link = |name| {
            let target = tree.local(&format!("/{name}")).into_os_string().into_vec();
            let version = format!("link-{:x}", twox_hash::XxHash3_64::oneshot(&target)).into();
            let (size, modified, details) = (target.len() as u64, SystemTime::now(), details.clone());
            (name, (Object { version, size, modified, kind: ObjectKind::Block, details }, target))
        };
        Self { store, links: BRANCHES.map(link).into() }
    }

    /// The store, if none of the keys is one of the links.
    fn for_changing(&self, keys: &[&str]) -> Result<&dyn Store> {
        if keys.iter().any(|key| self.is_fixed(key)) {
            return Err(ErrorKind::NotPermitted.because("mnt and Volumes in the DBFS root cannot be changed"));
        }
        Ok(&*self.store)
    }
}

#[async_trait]
impl Store for DbfsRoot {
    fn identity(&self) -> &str {
        self.store.identity()
    }

    fn capabilities(&self) -> Capabilities {
        // The links come first in a listing, whatever their place in the order.
        Capabilities { seeks_in_listings: false, batches_deletes: false, ..self.store.capabilities() }
    }

    fn credential_epoch(&self) -> u64 {
        self.store.credential_epoch()
    }

    fn is_fixed(&self, key: &str) -> bool {
        key.split('/').next().is_some_and(|first| self.links.contains_key(first))
    }

    fn check_key(&self, key: &str) -> Result<()> {
        self.store.check_key(key)
    }

    async fn stat(&self, key: &str) -> Result<Option<Object>> {
        if self.is_fixed(key) {
            return Ok(self.links.get(key).map(|(object, _)| object.clone()));
        }
        self.store.stat(key).await
    }

    async fn find_commit(&self, key: &str, id: u128) -> Result<Option<Object>> {
        self.store.find_commit(key, id).await
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        if self.is_fixed(&request.prefix) {
            return Ok(Page::default());
        }
        let mut page = self.store.list(request).await?;
        page.entries.retain(|listed| !self.is_fixed(&listed.key));
        if request.prefix.is_empty() && request.marker.is_none() {
            let links =
                self.links.iter().map(|(key, (object, _))| Listed { key: (*key).into(), object: Some(object.clone()) });
            page.entries.splice(..0, links);
        }
        Ok(page)
    }

    async fn read_watched(&self, blob: Pinned<'_>, offset: u64, into: &mut [u8], arrived: Arrivals<'_>) -> Result<()> {
        let Some((_, target)) = self.links.get(blob.key) else {
            return self.store.read_watched(blob, offset, into, arrived).await;
        };
        let part = target.get(offset as usize..offset as usize + into.len());
        into.copy_from_slice(part.ok_or_else(|| ErrorKind::Changed.because("the link has another target now"))?);
        Ok(())
    }

    async fn put(&self, change: Change<'_>, data: Bytes) -> Result<Object> {
        self.for_changing(&[change.key])?.put(change, data).await
    }

    async fn upload(&self, key: &str, replaces: Option<&Object>, reuse: bool) -> Result<Arc<dyn Upload>> {
        self.for_changing(&[key])?.upload(key, replaces, reuse).await
    }

    async fn append(&self, blob: Pinned<'_>, data: Bytes) -> Result<Object> {
        self.for_changing(&[blob.key])?.append(blob, data).await
    }

    async fn copy(&self, source: Pinned<'_>, change: Change<'_>) -> Result<Object> {
        self.for_changing(&[source.key, change.key])?.copy(source, change).await
    }

    async fn set_metadata(&self, change: Change<'_>) -> Result<Object> {
        self.for_changing(&[change.key])?.set_metadata(change).await
    }

    async fn create_folder(&self, change: Change<'_>) -> Result<Object> {
        self.for_changing(&[change.key])?.create_folder(change).await
    }

    async fn delete(&self, blob: Pinned<'_>) -> Result<()> {
        self.for_changing(&[blob.key])?.delete(blob).await
    }

    async fn rename(&self, source: Pinned<'_>, to: &str, replaces: Option<&Object>) -> Result<Object> {
        self.for_changing(&[source.key, to])?.rename(source, to, replaces).await
    }
}
