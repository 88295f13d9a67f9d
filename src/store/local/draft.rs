//! A new version of a local file, from its parts to its place.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags, Stat};
use rustix::io::Errno;

use super::place::{self, Found, Place, Root};
use super::{Local, attributes, on_disk};
use crate::error::{ErrorKind, Result};
use crate::store::{
    Block, Change, LONGEST_LINK, Object, ObjectKind, Pinned, SYMLINK_KEY, TEMPORARY_PREFIX, Upload, random_id,
};

/// A file that nobody sees yet, and that goes away unless it is published.
pub(super) struct Spool {
    file: File,
    len: AtomicU64,
    folder: File,
    /// Its own name where the file system cannot do without one, and else only for the final rename.
    name: String,
    is_named: bool,
}

pub(super) struct Part {
    range: Range<u64>,
    /// A stored file and how it was when opened, or `None` for the spool.
    stored: Option<(File, Stat)>,
}

impl Part {
    pub fn of(source: &Found, range: Range<u64>, spool: &Spool) -> Result<Part> {
        if let Some(target) = &source.link_target {
            return spool.add(target.get(range.start as usize..range.end as usize).ok_or(Errno::INVAL)?);
        }
        Ok(Part { range, stored: Some((source.file.as_ref().ok_or(Errno::ACCESS)?.try_clone()?, source.stat)) })
    }

    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }
}

impl Spool {
    /// On the file system that `key` will be on.
    pub fn beside(root: &Root, key: &str) -> Result<Spool> {
        place::check_key(key)?;
        let (folder, _) = root.descend(key.rsplit_once('/').map_or("", |(path, _)| path))?;
        let name = format!("{TEMPORARY_PREFIX}{:032x}", random_id());
        let open =
            |name, flags| rustix::fs::openat(&folder, name, flags | OFlags::RDWR | OFlags::CLOEXEC, Mode::from(0o600));
        let (file, is_named) = match open(".", OFlags::TMPFILE) {
            Err(Errno::OPNOTSUPP) => (open(&name, OFlags::CREATE | OFlags::EXCL)?, true),
            unnamed => (unnamed?, false),
        };
        Ok(Spool { file: file.into(), len: AtomicU64::new(0), folder, name, is_named })
    }

    pub fn add(&self, data: &[u8]) -> Result<Part> {
        let start = self.len.fetch_add(data.len() as u64, Ordering::Relaxed);
        self.file.write_all_at(data, start)?;
        Ok(Part { range: start..start + data.len() as u64, stored: None })
    }

    /// `heir_of` is the source of a copy.
    pub fn publish(
        &self,
        root: &Root,
        parts: &[&Part],
        change: &Change<'_>,
        heir_of: Option<&Found>,
    ) -> Result<Object> {
        if change.replaces.is_some_and(|old| old.kind == ObjectKind::Folder) {
            return Err(Errno::ISDIR.into());
        }
        let place = root.make_place(change.key)?;
        let old = place.find()?;
        // Before the work, and before a spool that has been published is touched again.
        if let Some(done) = old.as_ref().filter(|old| old.id == Some(change.id)) {
            return Ok(done.object.clone());
        }
        let end = parts
            .iter()
            .try_fold(0, |at, part| (part.stored.is_none() && part.range.start == at).then_some(part.range.end));
        let is_whole = end == Some(self.len.load(Ordering::Relaxed));
        let assembled = if is_whole { None } else { Some(self.assemble(root, change.key, parts)?) };
        let draft = assembled.as_ref().unwrap_or(self);
        if change.details.metadata.get(SYMLINK_KEY).is_some_and(|flag| flag == "true") {
            return draft.publish_link(&place, change, old);
        }
        place::check_expected(old.as_ref().map(|old| &old.object), change.replaces)?;
        match heir_of.or(old.as_ref()).and_then(|found| found.file.as_ref()) {
            Some(model) => attributes::inherit(&draft.file, model)?,
            None => attributes::give_owner(&draft.file, &place.folder),
        }
        attributes::write(&draft.file, change, None)?;
        draft.file.sync_all()?;
        place.commit(change, |_| {
            if !draft.is_named {
                let own = format!("/proc/self/fd/{}", draft.file.as_raw_fd());
                rustix::fs::linkat(rustix::fs::CWD, own, &place.folder, &draft.name, AtFlags::SYMLINK_FOLLOW)?;
            }
            move_in(if draft.is_named { &draft.folder } else { &place.folder }, &draft.name, &place, change)
        })
    }

    /// `io::copy` has the kernel do it, which on XFS and Btrfs shares the blocks.
    fn assemble(&self, root: &Root, key: &str, parts: &[&Part]) -> Result<Spool> {
        let whole = Spool::beside(root, key)?;
        for part in parts {
            let mut source = part.stored.as_ref().map_or(&self.file, |(file, _)| file);
            source.seek(SeekFrom::Start(part.range.start))?;
            let copied = io::copy(&mut source.take(part.len()), &mut &whole.file)?;
            part.stored.as_ref().map_or(Ok(()), |(file, before)| attributes::check_unwritten(file, before))?;
            if copied != part.len() {
                return Err(ErrorKind::Invalid.because("a block lies past the end of its source"));
            }
            whole.len.fetch_add(copied, Ordering::Relaxed);
        }
        Ok(whole)
    }

    fn publish_link(&self, place: &Place<'_>, change: &Change<'_>, old: Option<Found>) -> Result<Object> {
        let mut target = vec![0; self.len.load(Ordering::Relaxed).min(LONGEST_LINK + 1) as usize];
        self.file.read_exact_at(&mut target, 0)?;
        // A symlink cannot hold the change's id, so a replay is known by its target.
        if let Some(same) = old.filter(|old| old.link_target.as_ref() == Some(&target) && change.replaces.is_none()) {
            return Ok(same.object);
        }
        let name = format!("{}-link", self.name);
        place.commit(change, |_| {
            rustix::fs::symlinkat(&target[..], &place.folder, &name)?;
            attributes::write_link(&place.folder, &name, change.details)?;
            move_in(&place.folder, &name, place, change)
        })
    }
}

fn move_in(folder: &File, name: &str, place: &Place<'_>, change: &Change<'_>) -> Result<()> {
    let flags = if change.replaces.is_some() { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
    place::rename(folder, name, place, flags).inspect_err(|_| _ = rustix::fs::unlinkat(folder, name, AtFlags::empty()))
}

impl Drop for Spool {
    fn drop(&mut self) {
        if self.is_named {
            let _ = rustix::fs::unlinkat(&self.folder, &self.name, AtFlags::empty());
        }
    }
}

pub(super) struct LocalUpload {
    store: Local,
    key: String,
    /// `None` once committed, as the spool may then be the stored file itself.
    spool: parking_lot::RwLock<Option<Spool>>,
    /// A block's id is its index here.
    parts: Mutex<Vec<Arc<Part>>>,
}

impl LocalUpload {
    pub fn begin(store: &Local, key: &str) -> Result<LocalUpload> {
        let spool = Some(Spool::beside(&store.root, key)?).into();
        Ok(LocalUpload { store: store.clone(), key: key.to_owned(), spool, parts: Mutex::default() })
    }

    fn keep(&self, make: impl FnOnce(&Spool) -> Result<Part>) -> Result<Block> {
        let part = on_disk(&self.key, || make(self.spool.read().as_ref().ok_or_else(blocks_lost)?))?;
        let mut parts = self.parts.lock();
        let block = Block { id: parts.len().to_string(), len: part.len(), committed: false };
        parts.push(Arc::new(part));
        Ok(block)
    }
}

fn blocks_lost() -> crate::error::Error {
    ErrorKind::BlocksLost.because("its blocks are not part of an open upload")
}

#[async_trait]
impl Upload for LocalUpload {
    fn reusable(&self) -> &[Block] {
        &[]
    }

    async fn stage(&self, data: Bytes) -> Result<Block> {
        self.keep(|spool| spool.add(&data))
    }

    async fn stage_copy(&self, source: Pinned<'_>, range: Range<u64>) -> Result<Block> {
        self.keep(|spool| Part::of(&self.store.pinned(source)?, range, spool))
    }

    async fn commit(&self, blocks: &[Block], change: Change<'_>) -> Result<Object> {
        on_disk(change.key, || {
            let mut spool = self.spool.write();
            let Some(open) = spool.as_ref() else {
                let done = self.store.root.find(change.key)?.filter(|found| found.id == Some(change.id));
                return done.map(|found| found.object).ok_or_else(blocks_lost);
            };
            let staged = self.parts.lock().clone();
            let parts = blocks.iter().map(|block| Some(&**staged.get(block.id.parse::<usize>().ok()?)?));
            let parts: Vec<&Part> = parts.collect::<Option<_>>().ok_or_else(blocks_lost)?;
            let object = open.publish(&self.store.root, &parts, &change, None)?;
            *spool = None;
            Ok(object)
        })
    }
}
