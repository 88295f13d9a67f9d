//! Renaming a folder. On a flat account all blobs are copied before any is deleted, so a refusal
//! leaves the source whole, and a replay after a crash finishes the work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use futures_util::{StreamExt, stream};

use super::entry::{Entry, Urgency};
use super::log::Log;
use crate::error::{Error, ErrorKind, Result};
use crate::host::digest;
use crate::read::Blob;
use crate::store::{Change, ListRequest, Object, ObjectKind, Pinned, Store};

const COPIES_IN_FLIGHT: usize = 256;
/// Smaller than the service allows, since a batch takes longer the more it holds.
const DELETES_PER_BATCH: usize = 64;
const BATCHES_IN_FLIGHT: usize = 16;

type Blobs = Vec<(String, Object)>;

impl Log {
    pub(super) async fn move_folder(&self, entry: &Entry, marker: Option<Arc<Blob>>) -> Result<()> {
        let (store, reader) = (self.store(), &self.sender.reader);
        if let Some(folder) = marker.as_ref().filter(|_| store.capabilities().hierarchical) {
            let moved = reader.blob(entry.key.clone(), store.rename(folder.pinned(), &entry.key, None).await?);
            entry.file.update(|standing| standing.stored = Some(moved));
            return Ok(());
        }
        let from = entry.from.as_deref().unwrap_or_default();
        let mut sources = blobs_under(store, from).await?;
        // The new marker comes first, so that of two hosts that want the name only one goes on.
        let claim = Change { key: &entry.key, replaces: None, details: &entry.details, id: entry.id };
        let new_marker = store.create_folder(claim).await?;
        let copies = match self.copy_all(entry, from, &sources).await {
            (copies, None) => copies,
            (copies, Some(error)) => {
                let made: Blobs = copies.into_iter().flatten().chain([(entry.key.clone(), new_marker)]).collect();
                if entry.urgency != Urgency::Awaited
                    || entry.placed.get().is_some()
                    || delete_all(store, &made).await.is_err()
                {
                    self.note_half_done(entry);
                }
                return Err(error);
            }
        };
        self.note_half_done(entry);
        let observer = self.observer.get().and_then(std::sync::Weak::upgrade);
        for ((key, object), copy) in sources.iter().zip(copies) {
            let Some((new_key, new_object)) = copy else { continue };
            let (old, new) = (reader.blob(key.clone(), object.clone()), reader.blob(new_key, new_object));
            reader.cache().into_iter().for_each(|cache| cache.carry_over(old.id, new.id, |_| true));
            observer.iter().for_each(|observer| observer.blob_moved(&old, &new));
        }
        sources.extend(marker.map(|marker| (marker.key.clone(), marker.object.clone())));
        delete_all(store, &sources).await?;
        entry.file.update(|standing| standing.stored = Some(reader.blob(entry.key.clone(), new_marker)));
        Ok(())
    }

    /// From here on a failure leaves blobs on both sides, so the entry is kept until it is finished.
    fn note_half_done(&self, entry: &Entry) {
        let (version, modified, details) = (Default::default(), SystemTime::now(), entry.details.clone());
        self.note_placed(entry, &Object { version, size: 0, modified, kind: ObjectKind::Folder, details });
    }

    /// The copy of each source, where one was made, and the first failure.
    async fn copy_all(
        &self,
        entry: &Entry,
        from: &str,
        sources: &Blobs,
    ) -> (Vec<Option<(String, Object)>>, Option<Error>) {
        let has_failed = &AtomicBool::new(false);
        let copy = |at: usize| async move {
            if has_failed.load(Relaxed) {
                return (at, Ok(None));
            }
            let (key, object) = &sources[at];
            let new_key = format!("{}{}", entry.key, &key[from.len()..]);
            let copied = self.copy_one(entry, Pinned { key, object }, &new_key).await;
            has_failed.fetch_or(copied.is_err(), Relaxed);
            (at, copied.map(|copy| copy.map(|object| (new_key, object))))
        };
        let mut results = stream::iter(0..sources.len()).map(copy).buffer_unordered(COPIES_IN_FLIGHT);
        let (mut copies, mut failure) = (vec![None; sources.len()], None);
        while let Some((at, result)) = results.next().await {
            match result {
                Ok(copy) => copies[at] = copy,
                Err(error) => failure = failure.or(Some(error.kind.because(format!("{:?}: {error}", sources[at].0)))),
            }
        }
        (copies, failure)
    }

    async fn copy_one(&self, entry: &Entry, source: Pinned<'_>, key: &str) -> Result<Option<Object>> {
        let mut details = source.object.details.clone();
        Arc::make_mut(&mut details).keep_mtime(source.object.modified);
        // The same id at every replay, so that a copy that is there already counts as made.
        let id = entry.id ^ digest(&[source.key, "\0", &source.object.version]);
        let change = Change { key, replaces: None, details: &details, id };
        if source.object.kind != ObjectKind::Folder && !(key.ends_with('/') && source.object.size == 0) {
            self.store().check_key(key)?;
            return self.store().copy(source, change).await.map(Some);
        }
        // A folder can have a marker of each style, and gets one of ours.
        match self.store().create_folder(Change { key: key.trim_end_matches('/'), ..change }).await {
            Ok(marker) => Ok((!key.ends_with('/')).then_some(marker)),
            Err(error) => error.unless(ErrorKind::AlreadyExists).map(|()| None),
        }
    }
}

async fn blobs_under(store: &dyn Store, folder: &str) -> Result<Blobs> {
    let mut request = ListRequest { prefix: format!("{folder}/"), recursive: true, ..ListRequest::default() };
    let mut blobs = Vec::new();
    loop {
        let page = store.list(&request).await?;
        blobs.extend(page.entries.into_iter().filter_map(|listed| Some((listed.key, listed.object?))));
        request.marker = page.next;
        if request.marker.is_none() {
            return Ok(blobs);
        }
    }
}

/// A blob that someone has changed meanwhile is theirs, and stays.
async fn delete_all(store: &dyn Store, blobs: &Blobs) -> Result<()> {
    let delete = |start: usize| async move {
        let batch = blobs[start..].iter().take(DELETES_PER_BATCH).map(|(key, object)| Pinned { key, object });
        store.delete_many(&batch.collect::<Vec<_>>()).await
    };
    let batches = stream::iter((0..blobs.len()).step_by(DELETES_PER_BATCH)).map(delete);
    let outcomes: Vec<_> = batches.buffer_unordered(BATCHES_IN_FLIGHT).concat().await;
    outcomes.into_iter().filter_map(Result::err).try_for_each(|error| error.unless(ErrorKind::Changed))
}
