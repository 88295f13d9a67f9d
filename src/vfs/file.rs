//! What all local handles of one file share: its place on the service, and its draft.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::stale_pages::StalePages;
use crate::error::Error;
use crate::read::{Blob, Reading};
use crate::write::{Content, Draft, Tracked};

pub struct File {
    pub tracked: Arc<Tracked>,
    pub reading: Arc<Reading>,
    /// `None` while the file is just its stored version.
    draft: Mutex<Option<Draft>>,
    /// Lock order: `draft`, then this.
    pub stale_pages: Mutex<StalePages>,
    /// Copies from the draft, so that a `stat` never waits for a write to the local disk.
    size: AtomicU64,
    is_dirty: AtomicBool,
    /// Its blob is about to go, so what is local has to stay local.
    is_orphaned: AtomicBool,
}

impl File {
    pub fn new(stored: Option<Arc<Blob>>) -> Arc<Self> {
        Arc::new(File {
            size: stored.as_ref().map_or(0, |blob| blob.object.size).into(),
            tracked: Tracked::new(stored),
            reading: Arc::default(),
            draft: Mutex::default(),
            stale_pages: Mutex::default(),
            is_dirty: false.into(),
            is_orphaned: false.into(),
        })
    }

    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    pub fn is_dirty(&self) -> bool {
        self.is_dirty.load(Relaxed)
    }

    pub fn set_orphaned(&self, is_orphaned: bool) {
        self.is_orphaned.store(is_orphaned, Relaxed);
    }

    pub fn edit<T>(&self, edit: impl FnOnce(&mut Draft) -> T) -> T {
        let mut draft = self.draft.lock();
        let draft = draft
            .get_or_insert_with(|| Draft::new(Content::stored(self.size(), self.tracked.standing().generation + 1)));
        let result = edit(draft);
        let size = draft.content.size();
        if size < self.size.swap(size, Relaxed) {
            self.stale_pages.lock().renew(size..u64::MAX);
        }
        self.is_dirty.store(draft.is_dirty, Relaxed);
        result
    }

    /// Makes sure that nothing of the draft is ever committed.
    pub fn spoil(&self, error: &Error) {
        self.edit(|draft| {
            draft.is_dirty = true;
            draft.failure.get_or_insert_with(|| error.clone());
        });
    }

    /// Why the draft cannot be committed.
    pub fn spoiled(&self) -> Option<Error> {
        self.draft.lock().as_ref()?.failure.clone()
    }

    /// As much of `range` as there is, and its pieces unless they are all in the stored version.
    pub fn view(&self, range: Range<u64>) -> (Range<u64>, Option<Content>) {
        let draft = self.draft.lock();
        let range = range.start.min(self.size())..range.end.min(self.size());
        let content = draft.as_ref().map(|draft| &draft.content).filter(|content| !content.is_stored(range.clone()));
        (range.clone(), content.map(|content| content.slice(range)))
    }

    /// Lets go of what the service has now. With `is_idle`, no further commit is on its way.
    pub fn catch_up(&self, is_idle: bool) {
        let mut draft = self.draft.lock();
        if !self.is_orphaned.load(Relaxed) {
            draft.take_if(|draft| is_idle && !draft.is_dirty);
            draft.iter_mut().for_each(|draft| draft.rebase(self.tracked.standing().generation));
        }
    }
}
