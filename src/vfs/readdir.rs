//! Open folders, and handing their entries to the kernel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use compact_str::CompactString;

use super::node::{Ino, Place};
use super::paging::Window;
use super::stat::{Entry, Kind};
use super::tree::stale;
use super::{HandleId, Vfs};
use crate::error::{ErrorKind, Result};

pub struct FolderHandle {
    ino: Ino,
    opened: Instant,
    /// The names as of the first read, so that offsets stay put while the folder changes.
    names: Option<Vec<CompactString>>,
    /// In place of the names, for a folder that is too large.
    window: Option<Window>,
    /// How long the kernel may keep an entry, from its delivery.
    lifetime: Duration,
}

/// What a listing tells of one name.
pub enum Listed<'a> {
    /// The kernel takes a reference to it.
    Whole(&'a Entry),
    Bare(Ino, Kind),
}

impl Vfs {
    pub fn open_folder(&self, ino: Ino) -> Result<HandleId> {
        let state = &mut *self.state.lock();
        if state.tree.node(ino)?.place == Place::Replaced {
            return Err(stale());
        }
        state.tree.folder_mut(ino)?.handles += 1;
        state.next_handle += 1;
        state.folders.insert(
            state.next_handle,
            FolderHandle { ino, opened: Instant::now(), names: None, window: None, lifetime: Duration::ZERO },
        );
        Ok(state.next_handle)
    }

    pub fn close_folder(&self, id: HandleId) {
        let state = &mut *self.state.lock();
        let Some(handle) = state.folders.remove(&id) else { return };
        if let Ok(folder) = state.tree.folder_mut(handle.ino) {
            folder.handles -= 1;
            folder.snapshots -= u32::from(handle.names.is_some());
        }
    }

    /// Gets ready to read from `offset`. Programs open folders for other reasons too, so only this lists.
    pub async fn prepare_reading(self: &Arc<Self>, id: HandleId, offset: u64) -> Result<()> {
        let index = offset.saturating_sub(2) as usize;
        let (ino, opened, window, is_too_large) = {
            let state = &mut *self.state.lock();
            let handle = state.folders.get(&id).ok_or_else(stale)?;
            let (ino, opened, window) = match (&handle.names, &handle.window) {
                (None, None) => (handle.ino, handle.opened, None),
                _ if offset == 0 => (handle.ino, Instant::now(), None),
                (_, Some(window)) if !window.covers(index) => (handle.ino, handle.opened, Some(window.clone())),
                _ => return Ok(()),
            };
            if window.is_none() {
                self.note_visit(state, ino, false);
            }
            (ino, opened, window, state.tree.folder(ino)?.is_too_large)
        };
        let fits = window.is_none()
            && !is_too_large
            && match self.ensure_listed(ino, opened.checked_sub(self.options.freshness)).await {
                Err(error) if error.kind == ErrorKind::TooLarge => false,
                listed => listed.map(|()| true)?,
            };
        let window = if fits { None } else { Some(self.page_to(ino, window, index).await?) };
        let state = &mut *self.state.lock();
        let (folder, handle) = (state.tree.folder_mut(ino)?, state.folders.get_mut(&id).ok_or_else(stale)?);
        if fits && folder.is_too_large && folder.listed.is_none() {
            // Another listing has just found that it has outgrown memory, and some children are gone already.
            return Err(stale());
        }
        folder.snapshots = folder.snapshots + u32::from(fits) - u32::from(handle.names.is_some());
        (handle.names, handle.window) = (fits.then(|| folder.children.keys().cloned().collect()), window);
        handle.lifetime =
            self.options.freshness.saturating_sub(folder.listed.map_or(Duration::MAX, |listed| opened - listed));
        Ok(())
    }

    /// Offers `add` each entry from `offset` on, with the offset of the next, until it says that it is full.
    pub fn read_folder(&self, id: HandleId, offset: u64, mut add: impl FnMut(&str, Listed, u64) -> bool) -> Result<()> {
        let state = &mut *self.state.lock();
        let (handle, tree) = (state.folders.get(&id).ok_or_else(stale)?, &mut state.tree);
        let names = handle.names.as_deref().unwrap_or_default();
        for at in offset as usize..names.len() + 2 {
            let (name, ino) = match at {
                0 => (".", Some(handle.ino)),
                1 => ("..", tree.node(handle.ino).ok().map(|node| node.parent)),
                _ => (names[at - 2].as_str(), tree.child(handle.ino, &names[at - 2])),
            };
            let Some((ino, Ok(node))) = ino.map(|ino| (ino, tree.node_mut(ino))) else { continue };
            if add(name, Listed::Whole(&self.entry(ino, node, handle.lifetime)), at as u64 + 1) {
                return Ok(());
            }
            node.lookups += u64::from(at >= 2);
        }
        if let Some(window) = &handle.window {
            let rest = window
                .entries
                .iter()
                .zip(window.first as u64 + 3..)
                .skip((offset as usize).saturating_sub(window.first + 2));
            rest.into_iter().find(|((name, ino, kind), next)| add(name, Listed::Bare(*ino, *kind), *next));
        }
        Ok(())
    }

    /// Waits until the service has all that was done in a folder.
    pub async fn sync_folder(&self, ino: Ino) -> Result<()> {
        let key = self.state.lock().tree.key(ino);
        match key {
            Ok(key) => self.log.drain(&key).await.and_then(|()| self.log.check_folder(&key)),
            Err(_) => Ok(()),
        }
    }
}
