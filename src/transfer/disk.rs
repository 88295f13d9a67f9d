//! The kernel's tree as one end of a transfer: local files, and mounts as far as their modes allow.

mod crew;
mod part;

use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::join_all;
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use super::join;
use super::side::{Draft, Item, Kind, NewFile, Side, Stored};
use crate::error::{Error, ErrorKind, Result};
use crate::host::{Buffer, KIB, MIB};
use crate::store::Store;
use crew::Crew;
use part::{ORIGIN_XATTR, Part};

/// Threads on a disk mostly compete for a folder's lock. On a mount they wait for the service.
const THREADS_ON_A_DISK: usize = 8;
const THREADS_ON_A_MOUNT: usize = 64;
const SMALL_FILE: u64 = 64 * KIB;
const LARGEST_CACHED: u64 = 64 * MIB;

#[derive(Clone)]
pub struct Disk {
    is_mount: bool,
    crew: Arc<Crew>,
}

impl Disk {
    pub fn new(is_mount: bool) -> Disk {
        let threads = if is_mount { THREADS_ON_A_MOUNT } else { THREADS_ON_A_DISK };
        Disk { is_mount, crew: Crew::new(threads) }
    }

    async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        self.crew.run(false, work).await
    }

    /// For work that moves `len` bytes to or from one file.
    async fn run_on_file<T: Send + 'static>(
        &self,
        len: u64,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.crew.run(!self.is_mount && len <= SMALL_FILE, work).await
    }
}

fn path(key: &str) -> PathBuf {
    format!("/{key}").into()
}

fn item(key: String, found: &Metadata) -> io::Result<Item> {
    let kind = match found.file_type() {
        kind if kind.is_dir() => Kind::Folder,
        kind if kind.is_file() => Kind::File,
        kind if kind.is_symlink() => Kind::Link,
        _ => Kind::Odd,
    };
    let stored = Stored::Inode { number: found.ino(), uid: found.uid(), gid: found.gid() };
    let size = if kind == Kind::Folder { 0 } else { found.len() };
    Ok(Item { key, kind, size, modified: found.modified()?, mode: Some((found.mode() & 0o777) as u16), stored })
}

fn if_there<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn changed() -> Error {
    ErrorKind::Changed.because("another program has changed it meanwhile")
}

fn check_unchanged(item: &Item, now: &Metadata) -> Result<()> {
    let is_same_inode = matches!(item.stored, Stored::Inode { number, .. } if number == now.ino());
    let is_same_content = item.kind == Kind::Folder || (item.size, item.modified) == (now.len(), now.modified()?);
    if is_same_inode && is_same_content { Ok(()) } else { Err(changed()) }
}

/// The kernel has no conditional rename, so this is as near as it gets.
fn check_replaceable(key: &str, expected: Option<&Item>) -> Result<()> {
    match (if_there(fs::symlink_metadata(path(key)))?, expected) {
        (Some(now), Some(expected)) => check_unchanged(expected, &now),
        (None, None) => Ok(()),
        _ => Err(changed()),
    }
}

fn delete(item: &Item) -> Result<()> {
    let path = path(&item.key);
    match (if_there(fs::symlink_metadata(&path))?, item.kind) {
        (None, Kind::Odd) => Err(ErrorKind::Invalid.because("its name is not UTF-8; remove it with rm")),
        (None, _) => Ok(()),
        (Some(_), Kind::Folder) => Ok(fs::remove_dir(path)?),
        (Some(now), _) => check_unchanged(item, &now).and_then(|()| Ok(fs::remove_file(path)?)),
    }
}

#[async_trait]
impl Side for Disk {
    async fn stat(&self, key: &str) -> Result<Option<Item>> {
        let key = key.to_owned();
        self.run(|| Ok(if_there(fs::symlink_metadata(path(&key)))?.map(|found| item(key, &found)).transpose()?)).await
    }

    async fn children(&self, key: &str) -> Result<Vec<Item>> {
        let key = key.to_owned();
        let list = move || {
            let mut items = Vec::new();
            for entry in fs::read_dir(path(&key))? {
                let entry = entry?;
                let (name, Some(found)) = (entry.file_name(), if_there(entry.metadata())?) else { continue };
                let found = item(join(&key, &name.to_string_lossy()), &found)?;
                items.push(if name.to_str().is_some() { found } else { Item { kind: Kind::Odd, ..found } });
            }
            items.sort_by(|a, b| a.key.cmp(&b.key));
            Ok(items)
        };
        self.run(list).await
    }

    async fn read(&self, file: &Item, range: Range<u64>) -> Result<Bytes> {
        let (file, len) = (file.clone(), range.end - range.start);
        let read = move || {
            if file.kind == Kind::Link {
                return Ok(fs::read_link(path(&file.key))?.into_os_string().into_vec().into());
            }
            let opened = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(path(&file.key))?;
            let mut data = Buffer::new(len);
            let outcome = opened.read_exact_at(&mut data, range.start);
            // Programs write in place, so the bytes count only if the file is still as it was found.
            check_unchanged(&file, &opened.metadata()?)?;
            Ok(outcome.map(|()| data.freeze())?)
        };
        self.run_on_file(len, read).await
    }

    async fn origin(&self, file: &Item) -> Option<String> {
        let (path, mut value) = (path(&file.key), [0; 256]);
        let read = move || {
            let len = rustix::fs::lgetxattr(path, ORIGIN_XATTR, &mut value)?;
            Ok(String::from_utf8_lossy(&value[..len]).into_owned())
        };
        self.run(read).await.ok()
    }

    async fn make_parents(&self, key: &str) -> Result<()> {
        let path = path(key);
        self.run(move || Ok(path.parent().filter(|parent| !parent.is_dir()).map_or(Ok(()), fs::create_dir_all)?)).await
    }

    async fn make_folder(&self, key: &str, like: Option<&Item>) -> Result<()> {
        let (path, mode) = (path(key), like.and_then(|like| like.mode).map_or(0o777, |mode| mode & 0o777 | 0o700));
        let make = move || match DirBuilder::new().mode(mode.into()).create(&path) {
            Err(_) if fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir()) => Ok(()),
            outcome => Ok(outcome?),
        };
        self.run(make).await
    }

    async fn put(&self, new: &NewFile, data: Bytes) -> Result<()> {
        let (new, is_mount, len) = (new.clone(), self.is_mount, data.len() as u64);
        let put = move || {
            if new.original.kind == Kind::Link {
                return part::make_link(&new, &data);
            }
            // On a mount, `link` holds the folder's lock for a round trip, which would copy one file at a time.
            let is_copy = !matches!(new.original.stored, Stored::Nowhere);
            let part = Part::begin(new, is_mount && is_copy)?;
            part.write(0, &data)?;
            part.publish()
        };
        self.run_on_file(len, put).await
    }

    async fn begin(&self, new: &NewFile) -> Result<Box<dyn Draft>> {
        let (new, is_huge) = (new.clone(), !self.is_mount && new.original.size > LARGEST_CACHED);
        let begin = move || Part::begin(new, false).map(|part| if is_huge { part.past_the_page_cache() } else { part });
        let part = Arc::new(self.run(begin).await?);
        Ok(Box::new(Pieces { disk: self.clone(), part }))
    }

    async fn rename(&self, item: &Item, to: &str, replaces: Option<&Item>) -> Result<bool> {
        let (from, to, replaces) = (path(&item.key), to.to_owned(), replaces.cloned());
        let rename = move || {
            check_replaceable(&to, replaces.as_ref())?;
            let flags = if replaces.is_some() { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
            match rustix::fs::renameat_with(CWD, from, CWD, path(&to), flags) {
                // Another file system, or one that takes no flags.
                Err(Errno::XDEV | Errno::INVAL) => Ok(false),
                outcome => Ok(outcome.map(|()| true)?),
            }
        };
        self.run(rename).await
    }

    async fn delete(&self, items: &[Item]) -> Vec<Result<()>> {
        join_all(items.iter().cloned().map(|item| self.run(move || delete(&item)))).await
    }

    fn store(&self) -> Option<&Arc<dyn Store>> {
        None
    }
}

struct Pieces {
    disk: Disk,
    part: Arc<Part>,
}

#[async_trait]
impl Draft for Pieces {
    async fn add(&self, offset: u64, data: Bytes) -> Result<()> {
        let part = self.part.clone();
        self.disk.run(move || part.write(offset, &data)).await
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        let part = Arc::into_inner(self.part).expect("every piece has been written");
        self.disk.run(|| part.publish()).await
    }
}
