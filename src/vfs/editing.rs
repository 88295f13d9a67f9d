//! Changing a file's bytes, and committing them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::file::File;
use super::handles::Opening;
use super::node::{Ino, Place};
use super::stat::Changes;
use super::tree::{Tree, stale};
use super::{HandleId, Route, State, Vfs};
use crate::error::{Error, ErrorKind, Result};
use crate::host::MIB;
use crate::store::ObjectKind;
use crate::write::{Action, Draft, Entry, Frozen, Origin, SMALLEST_COPY, Urgency, is_delta_commit};

/// Checksumming more than this would hold up the thread that answers the kernel.
const SEALED_IN_PLACE: u64 = MIB;
/// With write-back, a smaller copy is quicker through this machine, as its `close` then need not wait.
const SMALLEST_WRITE_BACK_COPY: u64 = 4 * MIB;

impl Vfs {
    /// Stamps a file as modified through this handle.
    pub(super) fn begin_edit(&self, state: &mut State, id: HandleId) -> Result<Arc<File>> {
        let handle = state.handle(id)?;
        handle.has_changed = true;
        let (ino, file) = (handle.ino, handle.file.clone());
        let node = state.tree.node_mut(ino)?;
        let mut details = node.details();
        if details.mtime().is_some() {
            Arc::make_mut(&mut details).set_mtime(None);
        }
        node.local().details = Some(details);
        node.mark_modified();
        Ok(file)
    }

    /// Makes a change that starts at `offset`.
    fn edit<T>(&self, id: HandleId, offset: u64, edit: impl FnOnce(&mut Draft) -> Result<T>) -> Result<T> {
        let standing = self.state.lock().handle(id)?.file.tracked.standing();
        standing.failure.map_or(Ok(()), |failure| Err(conflict(failure)))?;
        if standing.stored.is_some_and(|blob| blob.object.kind == ObjectKind::Append && offset < blob.object.size) {
            return Err(ErrorKind::NotPermitted.because("an append blob can only be added to"));
        }
        let file = self.begin_edit(&mut self.state.lock(), id)?;
        file.edit(edit)
    }

    /// Call `make_room` first unless `has_room`.
    pub fn write(&self, id: HandleId, offset: u64, data: &[u8], route: Route) -> Result<()> {
        let (ino, file) = self.state.lock().handle(id).map(|handle| {
            handle.has_written = true;
            (handle.ino, handle.file.clone())
        })?;
        let written = self.edit(id, offset, |draft| {
            let parts = file.stale_pages.lock().admit(offset..offset + data.len() as u64, route);
            for Range { start, end } in parts {
                draft.write(&self.log.spools, start, &data[(start - offset) as usize..(end - offset) as usize])?;
            }
            Ok(draft.has_blocks_to_stage())
        });
        match written {
            Ok(true) => self.stage(ino),
            Ok(false) => {}
            Err(ref error) if file.tracked.standing().failure.is_none() => file.spoil(error),
            Err(_) => {}
        }
        written.map(|_| _ = self.activity.written_bytes.fetch_add(data.len() as u64, Relaxed))
    }

    /// Takes away setuid and setgid, as a write by someone without the right to keep them must.
    pub async fn drop_privileges(self: &Arc<Self>, ino: Ino) -> Result<()> {
        if self.has_privileges(ino) {
            self.set_attributes(ino, None, Changes { drop_privileges: true, ..Changes::default() }).await?;
            drop(self.invalidate(vec![super::Invalidation::Attributes(ino)]));
        }
        Ok(())
    }

    /// Starts sending a file's full blocks, unless an earlier change of its name would discard them.
    pub(super) fn stage(&self, ino: Ino) {
        let tree = &self.state.lock().tree;
        let (Ok(key), Some(live)) = (tree.key(ino), tree.node(ino).ok().and_then(|node| node.live.as_ref())) else {
            return;
        };
        let replaces = live.shadows.as_ref().unwrap_or(&live.file.tracked).stored().map(|blob| blob.object.clone());
        let takes_blocks = replaces.as_ref().is_none_or(|object| object.kind == ObjectKind::Block);
        if takes_blocks && !tree.overlay.is_pending(&key) && !tree.overlay.is_moving(&key) {
            live.file.edit(|draft| draft.stage(&self.log.sender, key, replaces));
        }
    }

    pub(super) fn resize(&self, id: HandleId, size: u64) -> Result<()> {
        self.edit(id, size, |draft| draft.resize(size))
    }

    /// Without a handle, it is a whole change by itself, unless the file is being written anyway.
    pub(super) async fn truncate(self: &Arc<Self>, ino: Ino, handle: Option<HandleId>, size: u64) -> Result<()> {
        if let Some(id) = handle {
            return self.resize(id, size);
        }
        let id = match self.open_file(ino, Opening { writes: true, ..Opening::default() }).await {
            // This host has just removed it, and nobody can tell that the truncation did not come first.
            Err(_) if self.state.lock().tree.node(ino).is_ok_and(|node| node.place == Place::Unlinked) => return Ok(()),
            opened => opened?,
        };
        let was_dirty = self.state.lock().tree.node(ino).is_ok_and(|node| node.is_dirty());
        let outcome = match self.resize(id, size) {
            Ok(()) if !was_dirty => self.commit(ino, false).await,
            outcome => outcome,
        };
        self.release(id).await;
        outcome
    }

    /// `fallocate`. Nothing is reserved: a blob has no holes, and the service no limit worth the name.
    pub fn allocate(&self, id: HandleId, range: Range<u64>, zeroes: bool, keeps_size: bool) -> Result<()> {
        let size = self.state.lock().handle(id)?.file.size();
        let range =
            if zeroes { range.start.min(size) } else { size }..if keeps_size { range.end.min(size) } else { range.end };
        if range.is_empty() { Ok(()) } else { self.edit(id, range.start, |draft| draft.set(range, Origin::Zeros)) }
    }

    /// Has the service copy a range at the next commit, and says how many bytes that is.
    /// `Unsupported` makes the kernel copy them itself.
    pub fn copy_range(&self, source: HandleId, range: Range<u64>, target: HandleId, offset: u64) -> Result<u64> {
        let (blob, to) = {
            let state = &mut *self.state.lock();
            let (from, to) = (state.handle(source)?.ino, state.handle(target)?.ino);
            let is_settled =
                from != to && state.tree.node(from).is_ok_and(|node| !node.is_ahead() && node.place == Place::Named);
            (state.handle(source)?.file.tracked.stored().filter(|_| is_settled), to)
        };
        let declined = || ErrorKind::Unsupported.because("the copy is better made here");
        let blob = blob.ok_or_else(declined)?;
        let len = range.end.min(blob.object.size).saturating_sub(range.start);
        let smallest = if self.options.write_back { SMALLEST_WRITE_BACK_COPY } else { SMALLEST_COPY };
        // The last of several calls may be short, and belongs with the others.
        if len > 0 && (blob.object.size < smallest || range.end - range.start < SMALLEST_COPY) {
            return Err(declined());
        }
        if len > 0 && self.state.lock().may_share_a_mapped_page(target, offset..offset + len)? {
            return Err(declined());
        }
        if len > 0 {
            let shift = range.start.wrapping_sub(offset) as i64;
            self.edit(target, offset, |draft| draft.set(offset..offset + len, Origin::Borrowed { blob, shift }))?;
            let state = &mut *self.state.lock();
            state.borrowers.insert(to);
            state.handle(target)?.has_written = true;
        }
        Ok(len)
    }

    /// Makes a file's draft its next version. With `if_closed`, not if a writer has opened it meanwhile.
    pub(super) async fn commit(self: &Arc<Self>, ino: Ino, if_closed: bool) -> Result<()> {
        let file = self.enliven(&mut self.state.lock().tree, ino)?.file.clone();
        // It was admitted when it was opened: a full log is no reason to refuse what has been written.
        let claim = match self.claim_admitted(|tree| Ok(vec![Self::claim_key(tree, ino)?])).await {
            Ok(claim) => claim,
            // While it is open, a later close tries again.
            Err(error) if !if_closed || self.enliven(&mut self.state.lock().tree, ino)?.writers > 0 => {
                return Err(error);
            }
            Err(error) => {
                let key = self.state.lock().tree.last_key(ino);
                tracing::error!(path = key, %error, "a closed file was not stored");
                file.spoil(&error);
                self.give_up(ino, &key).await;
                return Err(error);
            }
        };
        if let Some(failure) = file.spoiled() {
            self.give_up(ino, &claim.keys[0]).await;
            return Err(failure);
        }
        if self.options.write_back && file.is_dirty() {
            self.seal(&file).await.inspect_err(|error| file.spoil(error))?;
        }
        let change = {
            let tree = &mut self.state.lock().tree;
            let node = tree.node(ino)?;
            let is_reopened = if_closed && node.live.as_ref().is_some_and(|live| live.writers > 0);
            if node.place == Place::Unlinked || is_reopened {
                return Ok(());
            }
            if !file.is_dirty() {
                return file.tracked.standing().failure.map_or(Ok(()), |failure| Err(conflict(failure)));
            }
            // A file whose name another host has taken still tries, so that its bytes are kept.
            let last_known = || file.tracked.stored().map_or_else(|| tree.last_key(ino), |blob| blob.key.clone());
            let key = tree.key(ino).unwrap_or_else(|_| last_known());
            let entry = self.next_version(tree, ino, key).inspect_err(|error| file.spoil(error))?;
            self.submit(tree, ino, entry).inspect_err(|error| file.spoil(error))?
        };
        self.conclude(change, |_| Ok(())).await.map_err(|error| self.as_conflict(ino, error))
    }

    /// For a spoiled draft. Earlier versions that are on their way are sound, and the name must show them.
    async fn give_up(&self, ino: Ino, key: &str) {
        let _ = self.log.drain(key).await;
        self.abandon(&mut self.state.lock().tree, ino, &[]);
    }

    /// Works out the journal's checksums, which must not be done under a lock.
    async fn seal(&self, file: &File) -> Result<()> {
        let content = file.edit(|draft| (!draft.has_given_up()).then(|| draft.snapshot()));
        let Some(content) =
            content.filter(|content| content.bytes_where(|origin| !origin.is_remote()) > SEALED_IN_PLACE)
        else {
            return Ok(());
        };
        let seal = move || content.spools().into_iter().try_for_each(|spool| spool.seal().map(drop));
        Ok(tokio::task::spawn_blocking(seal).await.map_err(std::io::Error::other)??)
    }

    /// Freezes a file's draft into the entry that stores it at `key`.
    pub(super) fn next_version(&self, tree: &mut Tree, ino: Ino, key: String) -> Result<Entry> {
        let live = self.enliven(tree, ino)?;
        let Frozen { content, stream } =
            live.file.edit(|draft| draft.failure.clone().map_or_else(|| Ok(draft.freeze()), Err))?;
        let (replaces, is_commit) = (live.shadows.take(), is_delta_commit(&key));
        let urgency = if is_commit || !content.is_replayable() { Urgency::Awaited } else { self.urgency() };
        Ok(Entry {
            is_barrier: self.options.write_back && (is_commit || content.size() == 0),
            content: Some(content),
            stream: stream.into(),
            replaces,
            ..self.entry_at(tree, ino, key, Action::SaveFile, urgency)?
        })
    }

    /// Losing the race for a new name is a conflict like any other, unless the file asked to be the only one.
    pub(super) fn as_conflict(&self, ino: Ino, error: Error) -> Error {
        let is_exclusive =
            self.state.lock().tree.node(ino).is_ok_and(|node| node.live.as_ref().is_some_and(|live| live.is_exclusive));
        if is_exclusive { error } else { conflict(error) }
    }
}

pub fn conflict(error: Error) -> Error {
    match error.kind {
        ErrorKind::AlreadyExists | ErrorKind::NotFound => Error { message: error.message, ..stale() },
        _ => error,
    }
}
