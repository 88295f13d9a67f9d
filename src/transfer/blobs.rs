//! A store as one end of a transfer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::PIECES_IN_FLIGHT;
use super::side::{Draft, Item, Kind, NewFile, Side, Stored};
use crate::error::{Error, ErrorKind, Result};
use crate::host::{Buffer, MIB, apart};
use crate::store::{
    Block, Change, Details, LONGEST_LINK, ListRequest, Listed, Object, ObjectKind, Pinned, Store, Upload, cut, prefix,
    random_id,
};
use crate::vfs::Access;
use crate::vfs::split::{Shard, Splitter};
use crate::write::attributes::{GROUP, OWNER};
use crate::write::{Vacancy, ancestors, probe_folder};

const ORIGIN_KEY: &str = "lakemount_origin";
/// A tree of up to this many blobs is taken in one listing. A larger one is quicker folder by folder, side by side.
const SMALL_TREE: usize = 250;
const SERVER_PIECE: u64 = 32 * MIB;

pub struct Blobs {
    pub store: Arc<dyn Store>,
    /// Of the mount that will show these blobs. It decides which modes go without saying.
    pub access: Access,
}

fn item(key: &str, object: Object) -> Item {
    let kind = match object.kind {
        ObjectKind::Folder => Kind::Folder,
        _ if object.details.is_symlink() && (1..=LONGEST_LINK).contains(&object.size) => Kind::Link,
        _ => Kind::File,
    };
    let (modified, mode) = (object.details.mtime().unwrap_or(object.modified), object.details.mode());
    Item { key: key.into(), kind, size: object.size, modified, mode, stored: Stored::Blob(object) }
}

/// Each name of a listing once and in order, with the folders that it only implies.
fn items(prefix: &str, entries: Vec<Listed>) -> Vec<Item> {
    let mut items = Vec::with_capacity(entries.len());
    for Listed { key, object } in entries {
        let Some(path) = key.strip_prefix(prefix) else { continue };
        let is_odd = path.split_terminator('/').any(|name| matches!(name, "" | "." | ".."));
        if !is_odd {
            let folders = ancestors(path);
            items.extend(folders.map(|folder| Item::unstored(&key[..prefix.len() + folder.len()], Kind::Folder)));
        }
        items.extend(match object.map(|object| item(&key, object)) {
            Some(found) if is_odd || (key.ends_with('/') && found.size > 0) => Some(Item { kind: Kind::Odd, ..found }),
            Some(found) if key.ends_with('/') => Some(Item { kind: Kind::Marker, ..found }),
            None if is_odd => Some(Item::unstored(&key, Kind::Odd)),
            found => found,
        });
    }
    items.sort_by(|a, b| (&a.key, a.kind, a.object().is_none()).cmp(&(&b.key, b.kind, b.object().is_none())));
    items.dedup_by(|a, b| a.key == b.key && a.kind == b.kind);
    items
}

fn pinned(item: &Item) -> Result<Pinned<'_>> {
    item.object().map(|object| Pinned { key: &item.key, object }).ok_or_else(unaddressable)
}

fn unaddressable() -> Error {
    ErrorKind::Invalid.because("no URL leads to this name safely; remove it with the tool that made it")
}

/// A blob brings its own details. Local bytes leave those of the blob that they replace, as an edit does.
fn details(new: &NewFile, access: Access) -> Arc<Details> {
    let original = &new.original;
    let edited = new.replaces.as_ref().filter(|old| old.kind == Kind::File && original.kind == Kind::File);
    let mut details = match (original.object(), edited.and_then(Item::object)) {
        (Some(object), _) if new.is_move => (*object.details).clone(),
        (Some(object), _) => {
            let Details { metadata, headers, .. } = (*object.details).clone();
            let mut details = Details { metadata, headers, ..Details::default() };
            [OWNER, GROUP].into_iter().for_each(|name| details.set_id(name, None));
            details
        }
        (None, Some(old)) => (*old.details).clone(),
        (None, None) => {
            let mut details = Details::default();
            match original.kind {
                Kind::Link => details.mark_symlink(),
                _ => details.set_mode(original.mode.filter(|mode| *mode != access.default_mode(false))),
            }
            details
        }
    };
    details.set_mtime(new.keeps_time.then_some(original.modified));
    details.metadata.retain(|name, _| !name.eq_ignore_ascii_case(ORIGIN_KEY));
    details.metadata.extend(new.origin().map(|version| (ORIGIN_KEY.into(), version.into())));
    Arc::new(details)
}

fn replaced(new: &NewFile) -> Option<&Object> {
    new.replaces.as_ref().and_then(Item::object)
}

fn change<'a>(new: &'a NewFile, details: &'a Arc<Details>) -> Change<'a> {
    Change { key: &new.key, replaces: replaced(new), details, id: random_id() }
}

#[async_trait]
impl Side for Blobs {
    async fn stat(&self, key: &str) -> Result<Option<Item>> {
        let folder = || Item::unstored(key, Kind::Folder);
        if key.is_empty() {
            return Ok(Some(folder()));
        }
        self.store.check_key(key)?;
        let holds_any = async {
            if self.store.capabilities().hierarchical {
                return Ok(false);
            }
            // Exact paths open even for a credential that cannot list.
            let found = probe_folder(&*self.store, key).await.map(|found| found != Vacancy::Empty(None));
            found.or_else(|error| error.unless(ErrorKind::Denied).map(|()| false))
        };
        let (object, holds_any) = tokio::try_join!(self.store.stat(key), holds_any)?;
        let found = object.map(|object| item(key, object));
        Ok(if holds_any { found.filter(|found| found.kind == Kind::Folder).or_else(|| Some(folder())) } else { found })
    }

    async fn children(&self, key: &str) -> Result<Vec<Item>> {
        let (prefix, mut entries) = (prefix(key), Vec::new());
        let (mut splitter, first) = Splitter::new(&prefix, self.store.capabilities().seeks_in_listings, usize::MAX);
        let fetch = |shard: Shard| async move { (self.store.list(&shard.request).await, shard) };
        let mut pages = FuturesUnordered::from_iter([fetch(first)]);
        while let Some((page, shard)) = pages.next().await {
            let page = page?;
            pages.extend(splitter.advance(shard, &page, pages.len()).into_iter().map(fetch));
            entries.extend(page.entries);
        }
        Ok(items(&prefix, entries))
    }

    async fn explore(&self, key: &str) -> Result<(Vec<Item>, bool)> {
        let request =
            ListRequest { prefix: prefix(key), recursive: true, limit: Some(SMALL_TREE), ..Default::default() };
        match self.store.list(&request).await {
            Ok(page) if page.next.is_none() => Ok((items(&request.prefix, page.entries), true)),
            // An ACL further down can refuse the whole of a recursive listing.
            Err(error) if error.kind != ErrorKind::Denied => Err(error),
            _ => Ok((self.children(key).await?, false)),
        }
    }

    async fn read(&self, file: &Item, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        self.store.check_key(&file.key)?;
        let (store, file, is_whole) = (self.store.clone(), file.clone(), range == (0..file.size));
        let read = async move {
            let mut data = Buffer::new(range.end - range.start);
            store.read(pinned(&file)?, range.start, &mut data).await.map(|()| data.freeze())
        };
        // Each file has a task, but its pieces would share one.
        if is_whole { read.await } else { apart(read).await }
    }

    async fn origin(&self, file: &Item) -> Option<String> {
        let mut metadata = file.object()?.details.metadata.iter();
        metadata.find(|(name, _)| name.eq_ignore_ascii_case(ORIGIN_KEY)).map(|(_, version)| version.clone())
    }

    /// They appear with the first blob beneath them.
    async fn make_parents(&self, _key: &str) -> Result<()> {
        Ok(())
    }

    async fn make_folder(&self, key: &str, like: Option<&Item>) -> Result<()> {
        let mut details = like.and_then(Item::object).map(|object| (*object.details).clone()).unwrap_or_default();
        details.set_mode(like.and_then(|like| like.mode).filter(|mode| *mode != self.access.default_mode(true)));
        match self
            .store
            .create_folder(Change { key, replaces: None, details: &Arc::new(details), id: random_id() })
            .await
        {
            Err(error) if error.kind == ErrorKind::AlreadyExists => {
                self.stat(key).await?.filter(|found| found.kind == Kind::Folder).map(drop).ok_or(error)
            }
            outcome => outcome.map(drop),
        }
    }

    async fn put(&self, new: &NewFile, data: Bytes) -> Result<()> {
        self.store.put(change(new, &details(new, self.access)), data).await.map(drop)
    }

    async fn begin(&self, new: &NewFile) -> Result<Box<dyn Draft>> {
        let upload = self.store.upload(&new.key, replaced(new), false).await?;
        Ok(Box::new(Blocks { upload, new: new.clone(), access: self.access, staged: Mutex::default() }))
    }

    async fn copy_within(&self, new: &NewFile) -> Result<bool> {
        let (source, details) = (pinned(&new.original)?, details(new, self.access));
        self.store.check_key(source.key)?;
        // A whole copy takes its source's type and ACL. A new file is due its folder's ACL, and an old one its own.
        if new.is_move || (source.object.kind == ObjectKind::Block && !self.store.capabilities().hierarchical) {
            return self.store.copy(source, change(new, &details)).await.map(|_| true);
        }
        let (upload, size) = (self.store.upload(&new.key, replaced(new), false).await?, source.object.size);
        let pieces = stream::iter(cut(size, SERVER_PIECE));
        match pieces
            .map(|range| upload.stage_copy(source, range))
            .buffered(PIECES_IN_FLIGHT)
            .try_collect::<Vec<_>>()
            .await
        {
            Err(error) if error.kind == ErrorKind::Unsupported => Ok(false),
            blocks => upload.commit(&blocks?, change(new, &details)).await.map(|_| true),
        }
    }

    async fn rename(&self, item: &Item, to: &str, replaces: Option<&Item>) -> Result<bool> {
        let (Ok(source), true) = (pinned(item), self.store.capabilities().hierarchical) else { return Ok(false) };
        let rename = || self.store.rename(source, to, replaces.and_then(Item::object));
        match (rename().await, to.rsplit_once('/')) {
            // Unlike a write, a rename does not make the folders above it.
            (Err(error), Some((above, _))) if error.kind == ErrorKind::NotFound => {
                self.make_folder(above, None).await?;
                rename().await.map(|_| true)
            }
            (outcome, _) => outcome.map(|_| true),
        }
    }

    async fn delete(&self, items: &[Item]) -> Vec<Result<()>> {
        let blob = |item| match pinned(item) {
            Ok(blob) => self.store.check_key(blob.key).map(|()| Some(blob)),
            Err(_) if item.kind == Kind::Folder => Ok(None),
            Err(error) => Err(error),
        };
        let blobs: Vec<Result<Option<Pinned>>> = items.iter().map(blob).collect();
        let stored: Vec<Pinned> = blobs.iter().flatten().flatten().copied().collect();
        let mut outcomes = self.store.delete_many(&stored).await.into_iter();
        let unanswered = || Err(ErrorKind::Other.because("the service did not answer for this delete"));
        blobs.into_iter().map(|blob| blob?.map_or(Ok(()), |_| outcomes.next().unwrap_or_else(unanswered))).collect()
    }

    fn store(&self) -> Option<&Arc<dyn Store>> {
        Some(&self.store)
    }
}

struct Blocks {
    upload: Arc<dyn Upload>,
    new: NewFile,
    access: Access,
    staged: Mutex<BTreeMap<u64, Block>>,
}

#[async_trait]
impl Draft for Blocks {
    async fn add(&self, offset: u64, data: Bytes) -> Result<()> {
        let block = self.upload.stage(data).await?;
        self.staged.lock().insert(offset, block);
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        let blocks: Vec<Block> = self.staged.into_inner().into_values().collect();
        self.upload.commit(&blocks, change(&self.new, &details(&self.new, self.access))).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_a_listing_holds_every_usable_item_lies_in_a_listed_folder_beneath_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (details, modified) = (Arc::default(), std::time::UNIX_EPOCH);
        let object = Object { version: "1".into(), size: 0, modified, kind: ObjectKind::Block, details };
        for _ in 0..2000 {
            let mut key = || (0..rng.usize(..6)).map(|_| ["a", ".", "/", "../"][rng.usize(..4)]).collect::<String>();
            let entries: Vec<_> =
                (0..5).map(|_| Listed { key: format!("d/{}", key()), object: Some(object.clone()) }).collect();
            let found = items("d/", entries.clone());
            assert!(
                entries.iter().all(|entry| found.iter().any(|item| item.key == entry.key && item.object().is_some()))
            );
            for item in found.iter().filter(|item| matches!(item.kind, Kind::File | Kind::Folder)) {
                let (folder, name) = item.key.rsplit_once('/').unwrap();
                assert!(!matches!(name, "" | "." | ".."));
                assert!(folder == "d" || found.iter().any(|above| above.key == folder && above.kind == Kind::Folder));
            }
        }
    }
}
