//! Listing a folder into the tree, many parts of a long listing at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::SetOnce;

use super::Vfs;
use super::node::Ino;
use super::observe::Intake;
use super::split::{Shard, Splitter};
use super::tree::{Tree, join};
use crate::error::{ErrorKind, Result};
use crate::store::{ListRequest, Page};

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// The folder's own entries. A folder that has more than this is left unlisted.
    AtMost(usize),
    /// One page of all that is beneath the folder.
    Recursive(usize),
}

/// A listing in progress.
pub struct Flight {
    pub begun: Instant,
    scope: Scope,
    outcome: SetOnce<Result<Vec<Ino>>>,
}

impl Flight {
    /// The folders that it has listed whole.
    pub async fn landed(&self) -> &Result<Vec<Ino>> {
        self.outcome.wait().await
    }
}

/// A question to the service about a folder, or about one name in it.
pub struct Inquiry {
    vfs: Arc<Vfs>,
    folder: Ino,
    folder_key: String,
    pub key: String,
    pub asked: Instant,
}

impl Inquiry {
    /// False if the folder has been renamed or removed meanwhile.
    pub fn is_current(&self, tree: &Tree) -> bool {
        tree.key(self.folder).is_ok_and(|key| key == self.folder_key) && !tree.overlay.has_moved(&self.key, self.asked)
    }
}

impl Drop for Inquiry {
    /// Takes the state's lock, so an inquiry has to outlive any guard of it.
    fn drop(&mut self) {
        self.vfs.state.lock().tree.overlay.end_inquiry(self.asked);
    }
}

impl Vfs {
    /// Waits until the service's answer can be trusted: no rename is under way above, and no replay.
    pub(super) async fn inquire(self: &Arc<Self>, folder: Ino, name: Option<&str>) -> Result<Inquiry> {
        let key_in = |folder_key: &str| name.map_or_else(|| folder_key.to_owned(), |name| join(folder_key, name));
        let key = key_in(&self.state.lock().tree.key(folder)?);
        self.log.catch_up(&key).await?;
        self.when(|state| {
            let folder_key = match state.tree.key(folder) {
                Ok(folder_key) => folder_key,
                Err(error) => return Some(Err(error)),
            };
            let key = Some(key_in(&folder_key)).filter(|key| !state.tree.overlay.is_moving(key))?;
            Some(Ok(Inquiry { vfs: self.clone(), folder, folder_key, key, asked: state.tree.overlay.begin_inquiry() }))
        })
        .await
    }

    pub(super) fn may_list(&self) -> bool {
        !self.was_refused_listing.load(Relaxed)
    }

    pub(super) async fn list_page(&self, request: &ListRequest) -> Result<Page> {
        let page = self.reader.list(request).await;
        self.was_refused_listing.store(page.as_ref().is_err_and(|error| error.kind == ErrorKind::Denied), Relaxed);
        page
    }

    /// Returns once the folder's children are all that there was at `cutoff` or later. `TooLarge` if they do not fit.
    pub(super) async fn ensure_listed(self: &Arc<Self>, ino: Ino, cutoff: Option<Instant>) -> Result<()> {
        let cutoff = if self.state.lock().tree.is_in_work_folder(ino) { Some(Instant::now()) } else { cutoff };
        loop {
            let flight = {
                let tree = &mut self.state.lock().tree;
                tree.key(ino)?;
                let folder = tree.folder_mut(ino)?;
                folder.last_used = Some(Instant::now());
                if folder.listed.is_some() && folder.listed >= cutoff {
                    return Ok(());
                }
                let usable = folder.flight.clone().filter(|flight| Some(flight.begun) >= cutoff);
                usable.or_else(|| self.start_listing(tree, ino, Scope::AtMost(usize::MAX)))
            };
            let Some(flight) = flight else { continue };
            // A guess that fails is no reason to fail: a recursive listing can be refused further down.
            if let (Err(error), Scope::AtMost(usize::MAX)) = (flight.landed().await, flight.scope) {
                return Err(error.clone());
            }
        }
    }

    pub(super) fn start_listing(self: &Arc<Self>, tree: &mut Tree, ino: Ino, scope: Scope) -> Option<Arc<Flight>> {
        let flight = Arc::new(Flight { begun: Instant::now(), scope, outcome: SetOnce::new() });
        tree.folder_mut(ino).ok()?.flight = Some(flight.clone());
        let (vfs, flown) = (self.clone(), flight.clone());
        tokio::spawn(async move {
            let outcome = match scope {
                Scope::AtMost(most) => vfs.list_folder(ino, most).await,
                Scope::Recursive(most) => vfs.list_beneath(ino, most).await,
            };
            if let Ok(folder) = vfs.state.lock().tree.folder_mut(ino) {
                folder.flight.take_if(|current| Arc::ptr_eq(current, &flown));
                if outcome.is_err() {
                    (folder.misses, folder.hits) = (0.0, 0);
                }
            }
            let _ = flown.outcome.set(outcome);
        });
        Some(flight)
    }

    async fn list_beneath(self: &Arc<Self>, ino: Ino, most: usize) -> Result<Vec<Ino>> {
        let inquiry = self.inquire(ino, None).await?;
        let mut intake = Intake::new(ino, &inquiry.key, inquiry.asked);
        let request =
            ListRequest { prefix: intake.prefix.clone(), recursive: true, limit: Some(most), ..ListRequest::default() };
        let page = self.reader.list(&request).await?;
        let cut_at = page.next.map(|_| page.entries.last().map_or_else(String::new, |last| last.key.clone()));
        let tree = &mut self.state.lock().tree;
        if !inquiry.is_current(tree) {
            return Ok(Vec::new());
        }
        intake.add(tree, self.store(), page.entries, true);
        Ok(intake.finish(tree, cut_at.as_deref()))
    }

    async fn list_folder(self: &Arc<Self>, ino: Ino, most: usize) -> Result<Vec<Ino>> {
        let inquiry = self.inquire(ino, None).await?;
        let mut intake = Intake::new(ino, &inquiry.key, inquiry.asked);
        let mut may_split = self.store().capabilities().seeks_in_listings && self.reader.speculates();
        let (mut splitter, first) = Splitter::new(&intake.prefix, may_split, most);
        splitter.limit_shards(self.shared.most_pages());
        let fetch = |shard: Shard| async move { (self.list_page(&shard.request).await, shard) };
        let (mut pages, mut count) = (FuturesUnordered::from_iter([fetch(first)]), 0);
        while let Some((page, shard)) = pages.next().await {
            let page = page?;
            let mut next = splitter.advance(shard, &page, pages.len());
            if may_split && !self.store().capabilities().seeks_in_listings {
                // The service has turned out to ignore the seek, so every shard would list from the start.
                let (serial, whole) = Splitter::new(&intake.prefix, false, most);
                (splitter, next, may_split) = (serial, vec![whole], false);
                pages.clear();
            }
            count += page.entries.len();
            let tree = &mut self.state.lock().tree;
            if !inquiry.is_current(tree) {
                return Ok(Vec::new());
            }
            intake.add(tree, self.store(), page.entries, false);
            pages.extend(next.into_iter().map(fetch));
            let (folder, largest) = (tree.folder_mut(ino)?, self.shared.largest_listing());
            folder.is_too_large = folder.children.len() > largest && !pages.is_empty();
            if folder.is_too_large {
                let problem = format!(
                    "{:?} has over {largest} entries, which is more than `memory` allows at once; raise that in mounts.toml",
                    inquiry.key
                );
                return Err(ErrorKind::TooLarge.because(problem));
            }
            if count >= most && !pages.is_empty() {
                tree.folder_mut(ino)?.size_hint = Some(4 * count);
                return Ok(Vec::new());
            }
        }
        Ok(intake.finish(&mut self.state.lock().tree, None))
    }
}
