//! Opening, reading and closing files.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::file::File;
use super::jobs::is_staged_delta_commit;
use super::node::{Ino, Node, Place};
use super::stat::{Creator, Entry, Kind};
use super::tree::{Tree, stale};
use super::{HandleId, Invalidation, State, Vfs};
use crate::error::{ErrorKind, Result};
use crate::host::{Buffer, MIB, machine_memory};
use crate::store::ObjectKind;
use crate::write::{Urgency, is_delta_commit};

const DROPPED_AT_ONCE: u64 = 32 * MIB;
/// Some Arm kernels have pages of this size.
const LARGEST_PAGE: u64 = 64 << 10;

#[derive(Clone, Copy, Default)]
pub struct Opening {
    pub writes: bool,
    /// Only then can a mapping of it be written.
    pub reads_and_writes: bool,
    pub truncates: bool,
    pub is_exclusive: bool,
    /// The process that opens it.
    pub pid: u32,
}

pub struct Handle {
    pub ino: Ino,
    pub file: Arc<File>,
    pub opening: Opening,
    /// Since its last commit it has changed the file in any way, and it has written bytes.
    pub has_changed: bool,
    pub has_written: bool,
}

impl State {
    pub fn handle(&mut self, id: HandleId) -> Result<&mut Handle> {
        self.files.get_mut(&id).ok_or_else(stale)
    }

    /// After a copy the kernel drops the pages at its ends, and with them what a mapping has changed there meanwhile.
    pub fn may_share_a_mapped_page(&mut self, id: HandleId, range: Range<u64>) -> Result<bool> {
        let (ino, size) = self.handle(id).map(|handle| (handle.ino, handle.file.size()))?;
        let is_edge = |at: u64| at.is_multiple_of(LARGEST_PAGE);
        let shares = !is_edge(range.start) || (range.end < size && !is_edge(range.end));
        Ok(shares && self.files.values().any(|handle| handle.ino == ino && handle.opening.reads_and_writes))
    }
}

impl Vfs {
    /// A node that has lost its name gives `Changed`, on which the kernel looks the path up again.
    pub async fn open_file(self: &Arc<Self>, ino: Ino, opening: Opening) -> Result<HandleId> {
        // With no freshness at all, the lookup on the way here has just asked.
        if !self.options.freshness.is_zero() {
            self.revalidate(ino).await?;
        }
        if opening.writes {
            self.log.admit().await?;
        }
        let id = self.enter(ino, opening).await?;
        if !opening.writes {
            self.note_open(&mut self.state.lock(), ino);
        }
        if opening.truncates
            && let Err(error) = self.resize(id, 0)
        {
            self.release(id).await;
            return Err(error);
        }
        Ok(id)
    }

    /// Waits until it is decided whether the file's blob goes.
    async fn enter(&self, ino: Ino, opening: Opening) -> Result<HandleId> {
        self.when(|state| (!state.leaving.contains(&ino)).then(|| self.admit(state, ino, opening))).await
    }

    fn admit(&self, state: &mut State, ino: Ino, opening: Opening) -> Result<HandleId> {
        let node = state.tree.node_mut(ino)?;
        // A removed file's bytes live on only for as long as someone has it open.
        let is_gone = node.place == Place::Unlinked && node.live.as_ref().is_none_or(|live| live.handles == 0);
        if node.place == Place::Replaced || (is_gone && !opening.truncates) {
            return Err(stale());
        }
        node.object.take_if(|_| is_gone);
        if opening.writes || opening.truncates {
            self.check_writable(&state.tree, ino)?;
        }
        self.add_handle(state, ino, opening)
    }

    fn check_writable(&self, tree: &Tree, ino: Ino) -> Result<()> {
        let node = tree.node(ino)?;
        match &node.object {
            _ if self.options.read_only => Err(ErrorKind::ReadOnly.because("the mount is read-only")),
            Some(object) if object.kind == ObjectKind::Page => {
                Err(ErrorKind::NotPermitted.because("a page blob can only be read"))
            }
            Some(_) if node.name.ends_with(".json") && tree.key(ino).is_ok_and(|key| is_delta_commit(&key)) => {
                Err(ErrorKind::NotPermitted.because("a commit in a Delta log is never written again"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn add_handle(&self, state: &mut State, ino: Ino, opening: Opening) -> Result<HandleId> {
        let live = self.enliven(&mut state.tree, ino)?;
        live.handles += 1;
        live.writers += u32::from(opening.writes);
        state.next_handle += 1;
        state.files.insert(
            state.next_handle,
            Handle { ino, file: live.file.clone(), opening, has_changed: false, has_written: false },
        );
        Ok(state.next_handle)
    }

    /// Opens a new file that has no name.
    pub(super) fn add_file(
        &self,
        state: &mut State,
        parent: Ino,
        kind: Kind,
        creator: Creator,
        opening: Opening,
    ) -> Result<(Ino, HandleId)> {
        if self.options.read_only {
            return Err(ErrorKind::ReadOnly.because("the mount is read-only"));
        }
        let mut node = Node::new(None, false);
        node.local().details = Some(self.new_details(&state.tree, parent, kind, creator)?);
        let ino = state.tree.add(node);
        let id = self.add_handle(state, ino, opening)?;
        self.enliven(&mut state.tree, ino)?.is_exclusive = opening.is_exclusive;
        self.begin_edit(state, id)?.edit(|draft| draft.is_dirty = true);
        Ok((ino, id))
    }

    /// Creates a file, which the service learns of at its first commit. With no name it is `O_TMPFILE`.
    pub async fn create(
        self: &Arc<Self>,
        parent: Ino,
        name: Option<&str>,
        creator: Creator,
        opening: Opening,
    ) -> Result<(Entry, HandleId)> {
        let claim = match name {
            Some(name) => Some(self.claim_new_name(parent, name).await.map_err(|error| match error.kind {
                ErrorKind::AlreadyExists if !opening.is_exclusive => stale(),
                _ => error,
            })?),
            None => None,
        };
        let (ino, id) =
            self.add_file(&mut self.state.lock(), parent, Kind::File, creator, Opening { writes: true, ..opening })?;
        let show = |tree: &mut Tree| match name {
            Some(name) => self.show_new(tree, ino, parent, name),
            None => self.remember(tree, ino, std::time::Duration::ZERO),
        };
        let shown = match claim.as_ref().map(|claim| &claim.keys[0]) {
            Some(key) if opening.is_exclusive && is_staged_delta_commit(key) => {
                self.publish(ino, key, Urgency::Awaited, show).await
            }
            _ => show(&mut self.state.lock().tree),
        };
        drop(claim);
        if shown.is_err() {
            self.release(id).await;
        }
        let mut entry = shown?;
        // The kernel takes the link from an unnamed file itself.
        entry.stat.links = 1;
        Ok((entry, id))
    }

    pub async fn read(self: &Arc<Self>, id: HandleId, range: Range<u64>) -> Result<Vec<Bytes>> {
        let (ino, file) = self.state.lock().handle(id).map(|handle| (handle.ino, handle.file.clone()))?;
        file.stale_pages.lock().renew(range.clone());
        let outcome = self.read_file(&file, range.clone(), true).await;
        self.drop_behind(ino, &file, range);
        self.activity.read_bytes.fetch_add(outcome.iter().flatten().map(|part| part.len() as u64).sum(), Relaxed);
        if outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Changed) {
            self.state.lock().tree.doubt(ino);
        }
        outcome
    }

    /// A file that is too large to stay in the page cache would only push all else out of it.
    fn drop_behind(&self, ino: Ino, file: &File, read: Range<u64>) {
        let edge = read.end / DROPPED_AT_ONCE * DROPPED_AT_ONCE;
        if edge > read.start && file.size() > machine_memory() / 2 && !file.is_dirty() {
            let passed = edge.saturating_sub(2 * DROPPED_AT_ONCE)..edge - DROPPED_AT_ONCE;
            if !passed.is_empty() && file.reading.run().start <= passed.start {
                drop(self.invalidate(vec![Invalidation::Pages(ino, passed)]));
            }
        }
    }

    pub(super) async fn read_file(&self, file: &File, wanted: Range<u64>, reads_ahead: bool) -> Result<Vec<Bytes>> {
        loop {
            let ((range, pieces), stored) = (file.view(wanted.clone()), file.tracked.stored());
            let was_stored = pieces.is_none();
            let outcome = match (pieces, &stored) {
                _ if range.is_empty() => return Ok(Vec::new()),
                (Some(content), _) => {
                    let mut data = Buffer::new(range.end - range.start);
                    content
                        .read(&self.reader, stored.as_ref(), range.start, &mut data)
                        .await
                        .map(|()| vec![data.freeze()])
                }
                (None, Some(blob)) if range.end <= blob.object.size => {
                    if reads_ahead {
                        self.reader.read_ahead(&file.reading, blob, range.clone());
                    }
                    self.reader.read(blob, range).await
                }
                (None, _) => Err(stale()),
            };
            match outcome {
                Err(error) if matches!(error.kind, ErrorKind::Changed | ErrorKind::NotFound) => {
                    // It may be this host that has just replaced, moved or removed that version.
                    file.tracked.steady().await;
                    let key = stored.as_ref().map_or("", |blob| &blob.key);
                    self.when(|state| (!state.tree.overlay.is_moving(key)).then_some(())).await;
                    let is_elsewhere = file.tracked.stored().map(|blob| blob.id) != stored.map(|blob| blob.id);
                    let is_local_now = was_stored && file.view(wanted.clone()).1.is_some();
                    if !is_elsewhere && !is_local_now {
                        return Err(ErrorKind::Changed.because(error.message));
                    }
                }
                outcome => return outcome,
            }
        }
    }

    pub async fn read_link(self: &Arc<Self>, ino: Ino) -> Result<Vec<u8>> {
        let id = self.enter(ino, Opening::default()).await?;
        let target = self.read(id, 0..u64::MAX).await;
        self.release(id).await;
        Ok(target?.concat())
    }

    /// A descriptor is being closed. `is_still_open` says whether the process that opened the file,
    /// or the one that closes it, has another that writes to it.
    pub async fn flush(self: &Arc<Self>, id: HandleId, is_still_open: impl FnOnce(u32) -> bool) -> Result<()> {
        let (ino, file, opener, may_wait) = {
            let state = &mut *self.state.lock();
            let &mut Handle { ino, opening, has_changed, has_written, ref file } = state.handle(id)?;
            let file = file.clone();
            let live = self.enliven(&mut state.tree, ino)?;
            let is_alone = live.writers == 1;
            if !opening.writes || !(has_changed || is_alone) {
                return Ok(());
            }
            // Among several writers, the other descriptor could be another's: then commit.
            (ino, file, opening.pid, (is_alone || !has_written) && !live.is_linked)
        };
        if file.is_dirty() && may_wait && is_still_open(opener) {
            return Ok(());
        }
        self.state.lock().handle(id).map(|handle| (handle.has_changed, handle.has_written) = (false, false))?;
        self.commit(ino, false).await
    }

    pub async fn fsync(self: &Arc<Self>, id: HandleId) -> Result<()> {
        let (ino, file) = self.state.lock().handle(id).map(|handle| (handle.ino, handle.file.clone()))?;
        if self.options.read_only {
            return Ok(());
        }
        self.commit(ino, false).await?;
        let ticket = self.enliven(&mut self.state.lock().tree, ino)?.last_ticket.clone();
        let outcome = self.log.wait(ticket).await;
        file.tracked.standing().failure.map_or(outcome, Err).map_err(|error| self.as_conflict(ino, error))
    }

    /// The last reference to a handle is gone. What only a mapping wrote is committed now.
    pub async fn release(self: &Arc<Self>, id: HandleId) {
        let Some(Handle { ino, file, opening, .. }) = self.state.lock().files.remove(&id) else { return };
        let writers = self.enliven(&mut self.state.lock().tree, ino).map(|live| {
            live.writers -= u32::from(opening.writes);
            live.writers
        });
        if writers == Ok(0) && file.is_dirty() {
            // Nobody is left to tell. The log has parked and reported what failed.
            let _ = self.commit(ino, true).await;
        }
        let state = &mut *self.state.lock();
        state.sweeps.note_close(ino, &file.reading);
        self.enliven(&mut state.tree, ino).into_iter().for_each(|live| live.handles -= 1);
        Self::retire(&mut state.tree, ino);
    }
}
