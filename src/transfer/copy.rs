//! Copying and moving files, many at once and each in many pieces.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::JoinSet;

use super::plan::{Route, check_apart, check_routes, has_folder, no_folder};
use super::remove::is_file;
use super::side::NewFile;
use super::{Item, Kind, LISTINGS_IN_FLIGHT, MEMORY, PIECE, PIECES_IN_FLIGHT, Place, Selection, Work};
use super::{join, needs_recursion};
use crate::error::{ErrorKind, Result};
use crate::store::cut;
use crate::write::is_delta_commit;

const FILES_IN_FLIGHT: usize = 384;

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub recursive: bool,
    pub skips_existing: bool,
    pub keeps_times: bool,
    pub moves: bool,
}

enum Outcome {
    Copied,
    Renamed,
    Skipped,
}

/// Stores bytes as a file, in place of `replaces`.
pub async fn put(to: &Place, replaces: Option<Item>, data: Bytes) -> Result<()> {
    let original = Item { size: data.len() as u64, ..Item::unstored("", Kind::File) };
    let new = NewFile { key: to.key.clone(), original, replaces, keeps_time: false, is_move: false };
    let put = async {
        check_overwrite(to, &new)?;
        to.side.make_parents(&to.key).await?;
        to.side.put(&new, data).await
    };
    put.await.map_err(|error| to.blame(error))
}

fn check_overwrite(to: &Place, new: &NewFile) -> Result<()> {
    match new.replaces.as_ref().map(|old| old.kind) {
        Some(Kind::Folder) => Err(ErrorKind::IsAFolder.because("a folder has its name at the target")),
        Some(Kind::Odd) => Err(ErrorKind::Invalid.because("what has its name at the target is not a file")),
        Some(_) if is_delta_commit(to.address.join(to.below(&new.key)).to_string().trim_end_matches('/')) => {
            Err(ErrorKind::NotPermitted.because("a commit in a Delta log is never written again"))
        }
        _ => Ok(()),
    }
}

/// Whether a reader takes this file as word that the others are there.
fn announces_others(path: &str) -> bool {
    path.split('/').any(|name| matches!(name, "_SUCCESS" | "_delta_log"))
}

impl Work {
    /// Moves a file or a whole folder to a free name in one step. False where that takes a copy.
    pub async fn rename(&self, from: &Place, item: &Item, to: &Place) -> Result<bool> {
        check_apart(from, to)?;
        if !from.side.is_same(&*to.side) || to.stat().await?.is_some() {
            return Ok(false);
        }
        to.side.make_parents(&to.key).await.map_err(|error| to.blame(error))?;
        let is_done = from.side.rename(item, &to.key, None).await.map_err(|error| from.blame(error))?;
        match item.kind {
            Kind::Folder if is_done => self.report.lock().renamed_folders += 1,
            _ if is_done => self.count(item),
            _ => {}
        }
        Ok(is_done)
    }

    /// Copies each selection to the place beside it. An error means that no file was touched.
    pub async fn copy(self: &Arc<Self>, pairs: Vec<(Selection, Place)>, options: Options) -> Result<()> {
        for (Selection { base, items }, to) in &pairs {
            for item in items {
                let path = base.below(&item.key);
                if item.kind == Kind::Folder && !options.recursive {
                    return Err(needs_recursion(&base.show(path)));
                }
                check_apart(&base.join(path), &to.join(path))?;
            }
        }
        let route = async |(selection, to)| Route { items: self.walk(&selection).await, from: selection.base, to };
        let routes: Vec<Route> = stream::iter(pairs).map(route).buffered(LISTINGS_IN_FLIGHT).collect().await;
        check_routes(&routes)?;
        let preparations = stream::iter(&routes).map(|route| self.prepare(route)).buffered(LISTINGS_IN_FLIGHT);
        let present: Vec<_> = preparations.try_collect().await?;

        let routes: Arc<[Route]> = routes.into();
        let (mut files, mut announcements, mut left) = (Vec::new(), Vec::new(), vec![Left::default(); routes.len()]);
        for (index, (route, present)) in routes.iter().zip(present).enumerate() {
            for item in &route.items {
                let path = route.from.below(&item.key);
                if item.kind == Kind::Odd {
                    let problem =
                        "it is no ordinary file, or its name is no path (not UTF-8, or with a part such as ..)";
                    self.fail(route.from.show(path), ErrorKind::Invalid.because(problem));
                } else if !is_file(item) {
                    if present.get(path.trim_end_matches('/')).is_some_and(|there| there.kind == Kind::Folder) {
                        left[index].done.extend(options.moves.then(|| item.clone()));
                        continue;
                    }
                } else if !has_folder(&present, path) {
                    self.fail(route.from.show(path), no_folder());
                } else {
                    self.progress.files_total.fetch_add(1, Relaxed);
                    self.progress.bytes_total.fetch_add(item.size, Relaxed);
                    let (key, replaces) = (join(&route.to.key, path), present.get(path).cloned());
                    let (keeps_time, is_move) = (options.keeps_times, options.moves);
                    let new = NewFile { key, original: item.clone(), replaces, keeps_time, is_move };
                    let top = route.to.key.rsplit('/').next().unwrap_or_default();
                    if announces_others(top) || announces_others(path) { &mut announcements } else { &mut files }
                        .push((index, new));
                    continue;
                }
                left[index].kept.push(item.key.clone());
            }
        }
        self.copy_all(&routes, files, options, &mut left).await;
        if self.report.lock().failed.is_empty() {
            self.copy_all(&routes, announcements, options, &mut left).await;
        } else {
            for (index, NewFile { original, .. }) in announcements {
                let (from, problem) = (&routes[index].from, "held back, as it would vouch for files that failed");
                self.fail(from.show(from.below(&original.key)), ErrorKind::Other.because(problem));
                left[index].kept.push(original.key);
            }
        }
        let deletions =
            routes.iter().zip(left).map(|(route, left)| self.delete(&route.from, left.done, left.kept, |_| {}));
        stream::iter(deletions).buffer_unordered(LISTINGS_IN_FLIGHT).collect::<()>().await;
        Ok(())
    }

    async fn copy_all(
        self: &Arc<Self>,
        routes: &Arc<[Route]>,
        files: Vec<(usize, NewFile)>,
        options: Options,
        left: &mut [Left],
    ) {
        let (mut waiting, mut running) = (files.into_iter(), JoinSet::new());
        loop {
            for (index, new) in waiting.by_ref().take(FILES_IN_FLIGHT - running.len()) {
                let (work, routes) = (self.clone(), routes.clone());
                running
                    .spawn(async move { (work.copy_file(&routes[index], &new, options).await, index, new.original) });
            }
            let Some(ended) = running.join_next().await else { return };
            let (outcome, index, file) = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            self.progress.files_done.fetch_add(1, Relaxed);
            match outcome {
                Ok(Outcome::Skipped) => self.report.lock().skipped += 1,
                Ok(Outcome::Renamed) => self.count(&file),
                Ok(Outcome::Copied) => {
                    self.count(&file);
                    left[index].done.extend(options.moves.then_some(file));
                }
                Err(error) => {
                    let from = &routes[index].from;
                    self.fail(from.show(from.below(&file.key)), error);
                    left[index].kept.push(file.key);
                }
            }
        }
    }

    async fn copy_file(&self, Route { from, to, .. }: &Route, new: &NewFile, options: Options) -> Result<Outcome> {
        let (file, is_one_side) = (&new.original, from.side.is_same(&*to.side));
        if options.skips_existing && is_there(from, to, new).await {
            self.progress.bytes_total.fetch_sub(file.size, Relaxed);
            return Ok(Outcome::Skipped);
        }
        self.check_service()?;
        check_overwrite(to, new)?;
        let outcome = if is_one_side && new.is_move && to.side.rename(file, &new.key, new.replaces.as_ref()).await? {
            Outcome::Renamed
        } else if is_one_side && to.side.copy_within(new).await? {
            Outcome::Copied
        } else {
            return self.relay(from, to, new).await.map(|()| Outcome::Copied);
        };
        self.progress.bytes_done.fetch_add(file.size, Relaxed);
        Ok(outcome)
    }

    /// Passes a file's bytes through this process.
    async fn relay(&self, from: &Place, to: &Place, new: &NewFile) -> Result<()> {
        let (file, reserve) = (&new.original, |bytes: u64| self.memory.acquire_many(bytes.min(MEMORY) as u32));
        if file.size <= PIECE {
            let _memory = reserve(file.size).await;
            to.side.put(new, from.side.read(file, 0..file.size).await?).await?;
            self.progress.bytes_done.fetch_add(file.size, Relaxed);
            return Ok(());
        }
        let draft = to.side.begin(new).await?;
        let pass = |range: Range<u64>| {
            let (draft, len) = (&draft, range.end - range.start);
            async move {
                let _memory = reserve(len).await;
                draft.add(range.start, from.side.read(file, range).await?).await?;
                self.progress.bytes_done.fetch_add(len, Relaxed);
                Ok::<_, crate::error::Error>(())
            }
        };
        let pieces = cut(file.size, PIECE);
        stream::iter(pieces).map(pass).buffer_unordered(PIECES_IN_FLIGHT).try_collect::<()>().await?;
        draft.commit().await
    }
}

/// What becomes of a route's source after a move.
#[derive(Clone, Default)]
struct Left {
    /// The very versions that have been copied.
    done: Vec<Item>,
    kept: Vec<String>,
}

/// A blob's own time has whole seconds, so where a version was recorded it has to agree too.
async fn is_there(from: &Place, to: &Place, NewFile { original, replaces, .. }: &NewFile) -> bool {
    let Some(there) = replaces.as_ref().filter(|there| (there.kind, there.size) == (original.kind, original.size))
    else {
        return false;
    };
    if original.kind == Kind::Link {
        let (one, other) = tokio::join!(from.side.read(original, 0..there.size), to.side.read(there, 0..there.size));
        return one.is_ok() && one == other;
    }
    match original.object() {
        _ if there.modified != original.modified => false,
        Some(object) => to.side.origin(there).await.is_none_or(|version| version == object.version),
        None => true,
    }
}
