//! The local disk under the drafts: making room on it, and fetching onto it what is about to go.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::file::File;
use super::node::{Ino, Place};
use super::{HandleId, Vfs};
use crate::error::{ErrorKind, Result};
use crate::host::{GIB, MIB};
use crate::write::{Origin, Relief, is_within};

/// Freed at a time, so that the next writes need not come back.
const STEP: u64 = 32 * MIB;
const FETCHED_PIECE: u64 = 2 * MIB;
const PIECES_IN_FLIGHT: usize = 16;
/// Past this, removing a file that happens to be open would take minutes.
const MOST_KEPT_FOR_HANDLES: u64 = 4 * GIB;
/// The kernel reports a close only after it has returned, so a file may seem open for this long.
const RELEASE_LAG: Duration = Duration::from_millis(2);

/// Keeps a file from being opened anew.
#[must_use]
pub struct Leaving {
    vfs: Arc<Vfs>,
    ino: Ino,
}

impl Drop for Leaving {
    fn drop(&mut self) {
        let state = &mut *self.vfs.state.lock();
        state.leaving.remove(&self.ino);
        // If it was refused, the file goes on as before.
        let stayed = state.tree.node(self.ino).ok().filter(|node| node.place == Place::Named);
        if let Some(live) = stayed.and_then(|node| node.live.as_ref()) {
            live.file.set_orphaned(false);
            live.file.catch_up(live.pending == 0);
        }
        self.vfs.changed.notify_waiters();
    }
}

impl Vfs {
    pub fn has_room(&self, len: u64) -> bool {
        self.log.spools.has_room(len)
    }

    /// The cache gives way, then running commits end, then files give up blocks that the service has staged.
    /// If all that is not enough, the write has failed.
    pub async fn make_room(self: &Arc<Self>, id: HandleId, len: u64) -> Result<()> {
        let (ino, file) = self.state.lock().handle(id).map(|handle| (handle.ino, handle.file.clone()))?;
        let outcome = async {
            while !self.has_room(len) {
                if !(self.log.spools.remove_spares()
                    || self.shrink_cache(len + STEP).await
                    || self.log.wait_for_one(|_| true).await?
                    || self.give_up_blocks(ino).await?)
                {
                    // The cache may still be copying from files that have been committed.
                    let _ = tokio::time::timeout(Duration::from_secs(5), self.shared.cache.settled()).await;
                    let folder = self.log.spools.folder();
                    let full =
                        || ErrorKind::NoSpace.because(format!("the disk under {folder:?} is full; free some space"));
                    return self.has_room(len).then_some(()).ok_or_else(full);
                }
            }
            Ok(())
        };
        outcome.await.inspect_err(|error| file.spoil(error))
    }

    async fn shrink_cache(&self, bytes: u64) -> bool {
        let cache = self.shared.cache.clone();
        self.shared.is_one_disk && tokio::task::spawn_blocking(move || cache.give_way(bytes)).await.unwrap_or(false)
    }

    /// Takes from the writer's own file first. False if no file has anything to give.
    async fn give_up_blocks(&self, own: Ino) -> Result<bool> {
        let files: Vec<_> = {
            let tree = &self.state.lock().tree;
            let dirty =
                |ino| Some((ino, tree.node(ino).ok()?.live.as_ref()?.file.clone())).filter(|(_, file)| file.is_dirty());
            [own].into_iter().chain(tree.live.iter().copied()).filter_map(dirty).collect()
        };
        for (ino, file) in files {
            self.stage(ino);
            match file.edit(|draft| draft.give_up_staged())? {
                Relief::Freed => return Ok(true),
                Relief::After(staging) => {
                    // Another file's refusal is not this writer's, and that block is passed over next time.
                    return staging
                        .wait()
                        .await
                        .as_ref()
                        .err()
                        .filter(|_| ino == own)
                        .map_or(Ok(true), |error| Err(error.clone()));
                }
                Relief::Nothing => {}
            }
        }
        Ok(false)
    }

    /// Before a file's blob is deleted or replaced: its open handles get the rest of it, if that fits.
    pub(super) async fn keep_for_handles(self: &Arc<Self>, ino: Ino) -> Leaving {
        self.state.lock().leaving.insert(ino);
        let leaving = Leaving { vfs: self.clone(), ino };
        let open_file = || {
            let tree = &self.state.lock().tree;
            tree.node(ino).ok()?.live.as_ref().filter(|live| live.handles > 0).map(|live| live.file.clone())
        };
        if open_file().is_some_and(|file| file.size() > FETCHED_PIECE) {
            tokio::time::sleep(RELEASE_LAG).await;
        }
        let Some(file) = open_file() else { return leaving };
        file.set_orphaned(true);
        if let Err(error) = self.fetch_pieces(&file, MOST_KEPT_FOR_HANDLES, Origin::is_remote).await {
            tracing::warn!(%error, "a removed file is still open, and reading the rest of it will fail");
        }
        leaving
    }

    /// Before blobs change: the drafts that `copy_file_range` has pointed at them get those bytes.
    pub(super) async fn repay_borrowers(self: &Arc<Self>, keys: &[String]) -> Result<()> {
        let borrowers: Vec<_> = {
            let state = &mut *self.state.lock();
            state.borrowers.retain(|ino| state.tree.live.contains(ino));
            state
                .borrowers
                .iter()
                .filter_map(|&ino| Some(state.tree.node(ino).ok()?.live.as_ref()?.file.clone()))
                .collect()
        };
        let is_affected = |origin: &Origin| matches!(origin, Origin::Borrowed { blob, .. } if keys.iter().any(|key| is_within(&blob.key, key)));
        for file in borrowers {
            if file.is_dirty() {
                self.fetch_pieces(&file, u64::MAX, is_affected).await?;
            } else if file.view(0..u64::MAX).1.is_some_and(|content| content.bytes_where(is_affected) > 0) {
                // Its commit is copying them now.
                file.tracked.steady().await;
            }
        }
        Ok(())
    }

    async fn fetch_pieces(&self, file: &File, most: u64, is_wanted: impl Fn(&Origin) -> bool) -> Result<()> {
        let wanted_in = |content: &crate::write::Content, range| -> Vec<_> {
            content.spans(range).filter(|(_, origin)| is_wanted(origin)).map(|(span, _)| span).collect()
        };
        let spans = file.edit(|draft| wanted_in(&draft.content, 0..u64::MAX));
        let total: u64 = spans.iter().map(|span| span.end - span.start).sum();
        if total > 0 && (total > most || !self.has_room(total)) {
            return Err(ErrorKind::NoSpace.because("an open file needs more of this blob than can be kept locally"));
        }
        let cut = |span: std::ops::Range<u64>| {
            span.clone().step_by(FETCHED_PIECE as usize).map(move |start| start..span.end.min(start + FETCHED_PIECE))
        };
        let pieces: Vec<_> = spans.into_iter().flat_map(cut).collect();
        let wanted_in = &wanted_in;
        let fetch = |piece: std::ops::Range<u64>| async move {
            let data = self.read_file(file, piece.clone(), false).await?.concat();
            // What has been written meanwhile stays.
            file.edit(|draft| {
                wanted_in(&draft.content, piece.start..piece.start + data.len() as u64).into_iter().try_for_each(
                    |span| {
                        let bytes = &data[(span.start - piece.start) as usize..(span.end - piece.start) as usize];
                        draft.keep(&self.log.spools, span.start, bytes).map(drop)
                    },
                )
            })
        };
        stream::iter(pieces).map(fetch).buffer_unordered(PIECES_IN_FLIGHT).try_collect().await
    }
}
