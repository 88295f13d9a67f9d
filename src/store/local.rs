//! A folder on this machine as a hierarchical store.
//!
//! Files stay ordinary files. A new version is written aside and renamed into place under a lock on
//! its folder, which other processes that use this store take too.

mod attributes;
mod draft;
mod listing;
mod place;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use rustix::fs::{AtFlags, Mode, RenameFlags};
use rustix::io::Errno;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::{Arrivals, Capabilities, Change, ListRequest, Object, ObjectKind, Page, Pinned, Store, Upload};
use crate::error::{Error, ErrorKind, Result};
use draft::{Part, Spool};
use place::{Found, Root};

#[derive(Clone)]
pub struct Local {
    root: Arc<Root>,
    identity: Arc<str>,
}

impl Local {
    /// Blocks.
    pub fn open(path: &Path) -> Result<Local> {
        let opened = path.canonicalize().and_then(|real| Ok((Root::open(&real)?, real)));
        let (root, real) = opened.map_err(|error| {
            let fix = if error.kind() == std::io::ErrorKind::NotFound { "; create it first" } else { "" };
            let error = Error::from(error);
            error.kind.because(format!("cannot open the folder {path:?}: {error}{fix}"))
        })?;
        let identity = format!("file://{}/", real.to_string_lossy().trim_end_matches('/')).into();
        Ok(Local { root: Arc::new(root), identity })
    }

    fn pinned(&self, blob: Pinned<'_>) -> Result<Found> {
        self.root.find(blob.key)?.filter(|found| found.object.version == blob.object.version).ok_or_else(changed)
    }

    fn make_folder(&self, change: Change<'_>) -> Result<Object> {
        let place = self.root.make_place(change.key)?;
        place.commit(&Change { replaces: None, ..change }, |_| {
            rustix::fs::mkdirat(&place.folder, place.name, Mode::RWXU)?;
            let folder = place.find()?.and_then(|found| found.file).ok_or_else(changed)?;
            attributes::give_owner(&folder, &place.folder);
            let written = attributes::write(&folder, &change, None);
            written.inspect_err(|_| _ = rustix::fs::unlinkat(&place.folder, place.name, AtFlags::REMOVEDIR))
        })
    }

    fn remove(&self, blob: Pinned<'_>) -> Result<()> {
        let Some(place) = self.root.place(blob.key)? else { return Ok(()) };
        let lock = place.lock()?;
        let Some(found) = place.find()? else { return Ok(()) };
        let is_folder = found.object.kind == ObjectKind::Folder;
        if found.object.version != blob.object.version && !(is_folder && blob.object.kind == ObjectKind::Folder) {
            return Err(changed());
        }
        if let Some(folder) = found.file.filter(|_| is_folder) {
            listing::remove_leftovers(&folder)?;
        }
        rustix::fs::unlinkat(&place.folder, place.name, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })?;
        drop(lock);
        Ok(place.folder.sync_all()?)
    }

    fn move_to(&self, source: Pinned<'_>, key: &str, replaces: Option<&Object>) -> Result<Object> {
        self.check_key(key)?;
        let to = self.root.place(key)?.ok_or_else(|| ErrorKind::NotFound.because("its new folder does not exist"))?;
        let from = self.root.place(source.key)?;
        let locks = to.lock_with(from.as_ref())?;
        let is_folder = source.object.kind == ObjectKind::Folder;
        let is_source = |object: &Object| object.version == source.object.version;
        let moving = from.as_ref().map(|from| from.find()).transpose()?.flatten().map(|found| found.object);
        let moving = moving.filter(|object| is_source(object) || (is_folder && object.kind == ObjectKind::Folder));
        let there = to.find()?.map(|found| found.object);
        let Some((from, moving)) = from.as_ref().zip(moving) else {
            return there.filter(is_source).ok_or_else(changed);
        };
        place::check_expected(there.as_ref(), replaces)?;
        if there.is_some_and(|object| object.kind == ObjectKind::Folder) {
            return Err(Errno::ISDIR.into());
        }
        let flags = if replaces.is_some() { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        place::rename(&from.folder, from.name, &to, flags)?;
        drop(locks);
        to.folder.sync_all()?;
        from.folder.sync_all()?;
        Ok(moving)
    }
}

fn changed() -> Error {
    ErrorKind::Changed.because("it has been changed or deleted by another program")
}

/// Does disk work without holding up the runtime's other tasks, and names `key` in its error.
fn on_disk<T>(key: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let has_workers = Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread);
    let outcome = if has_workers { tokio::task::block_in_place(work) } else { work() };
    outcome.map_err(|error| error.kind.because(format!("{key:?}: {error}")))
}

fn opened(found: Found) -> Result<File> {
    found.file.ok_or_else(|| Errno::ACCESS.into())
}

#[async_trait]
impl Store for Local {
    fn identity(&self) -> &str {
        &self.identity
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { hierarchical: true, local: true, ..Capabilities::default() }
    }

    fn check_key(&self, key: &str) -> Result<()> {
        place::check_key(key)
    }

    async fn stat(&self, key: &str) -> Result<Option<Object>> {
        on_disk(key, || Ok(self.root.find(key)?.map(|found| found.object)))
    }

    async fn find_commit(&self, key: &str, id: u128) -> Result<Option<Object>> {
        on_disk(key, || Ok(self.root.find(key)?.filter(|found| found.id == Some(id)).map(|found| found.object)))
    }

    async fn list(&self, request: &ListRequest) -> Result<Page> {
        on_disk(&request.prefix, || listing::page(&self.root, request))
    }

    async fn read_watched(&self, blob: Pinned<'_>, offset: u64, into: &mut [u8], _: Arrivals<'_>) -> Result<()> {
        on_disk(blob.key, || {
            let found = self.pinned(blob)?;
            if let Some(target) = &found.link_target {
                into.copy_from_slice(target.get(offset as usize..offset as usize + into.len()).ok_or_else(changed)?);
                return Ok(());
            }
            let (stat, file) = (found.stat, opened(found)?);
            let read = file.read_exact_at(into, offset);
            attributes::check_unwritten(&file, &stat)?;
            Ok(read?)
        })
    }

    async fn put(&self, change: Change<'_>, data: Bytes) -> Result<Object> {
        on_disk(change.key, || {
            let spool = Spool::beside(&self.root, change.key)?;
            let part = spool.add(&data)?;
            spool.publish(&self.root, &[&part], &change, None)
        })
    }

    async fn upload(&self, key: &str, _replaces: Option<&Object>, _reuse: bool) -> Result<Arc<dyn Upload>> {
        on_disk(key, || Ok(Arc::new(draft::LocalUpload::begin(self, key)?) as Arc<dyn Upload>))
    }

    async fn append(&self, blob: Pinned<'_>, _data: Bytes) -> Result<Object> {
        Err(ErrorKind::NotPermitted.because(format!("{:?} is not an append blob", blob.key)))
    }

    async fn copy(&self, source: Pinned<'_>, change: Change<'_>) -> Result<Object> {
        on_disk(change.key, || {
            if source.object.kind == ObjectKind::Folder {
                return self.make_folder(change);
            }
            if let Some(done) = self.root.find(change.key)?.filter(|found| found.id == Some(change.id)) {
                return Ok(done.object);
            }
            let (spool, found) = (Spool::beside(&self.root, change.key)?, self.pinned(source)?);
            let part = Part::of(&found, 0..source.object.size, &spool)?;
            spool.publish(&self.root, &[&part], &change, Some(&found))
        })
    }

    async fn set_metadata(&self, change: Change<'_>) -> Result<Object> {
        on_disk(change.key, || {
            let place = self.root.place(change.key)?.ok_or_else(changed)?;
            place.commit(&change, |old| {
                let old = old.ok_or_else(changed)?;
                if old.link_target.is_some() {
                    return attributes::write_link(&place.folder, place.name, change.details);
                }
                let headers = old.object.details.headers.clone();
                let details = Arc::new(super::Details {
                    metadata: change.details.metadata.clone(),
                    headers,
                    ..Default::default()
                });
                let before = old.object.details.clone();
                attributes::write(&opened(old)?, &Change { details: &details, ..change }, Some(&before))
            })
        })
    }

    async fn create_folder(&self, change: Change<'_>) -> Result<Object> {
        on_disk(change.key, || self.make_folder(change))
    }

    async fn delete(&self, blob: Pinned<'_>) -> Result<()> {
        on_disk(blob.key, || self.remove(blob))
    }

    async fn rename(&self, source: Pinned<'_>, to: &str, replaces: Option<&Object>) -> Result<Object> {
        on_disk(source.key, || self.move_to(source, to, replaces))
    }
}
