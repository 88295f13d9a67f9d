//! Listing ahead of a program that walks a tree.
//!
//! The folders that it has yet to enter are listed recursively, one page each, which takes in whole
//! small subtrees at once. A listing is only good while it is fresh, so the reach follows the walk's pace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::listing::Scope;
use super::node::{Ino, ROOT};
use super::tree::{Tree, join};
use super::{State, Vfs};

const PAGE: usize = 500;
/// For the folder that the program is waiting for.
const AWAITED_PAGE: usize = 100;
/// In entries: how much may be listed and not yet visited.
const FIRST_REACH: usize = 4000;
const FURTHEST_REACH: usize = 40_000;
/// A request costs about as much as this many entries.
const REQUEST: usize = 50;
const MOST_IN_FLIGHT: usize = 32;
const MOST_QUEUED: usize = 20_000;
/// Folders entered this soon after one another are a program's doing.
const STEP: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Walk {
    /// By key, which is about the order of a walk.
    queue: BTreeMap<String, Ino>,
    position: String,
    began: Option<Instant>,
    last_step: Option<(Instant, Ino)>,
    reach: usize,
    unvisited: usize,
    in_flight: usize,
    /// What a recent page has brought.
    usual_page: usize,
    /// The folders whose subfolders have been queued.
    opened: rustc_hash::FxHashSet<Ino>,
}

impl Walk {
    fn enqueue_subfolders(&mut self, tree: &Tree, ino: Ino) {
        let (Ok(folder), Ok(key)) = (tree.folder(ino), tree.key(ino)) else { return };
        let subfolders = folder.children.iter().filter(|(_, child)| tree.folder(**child).is_ok());
        let room = MOST_QUEUED.saturating_sub(self.queue.len());
        self.queue.extend(subfolders.take(room).map(|(name, child)| (join(&key, name), *child)));
    }

    /// Whether the program that is walking has listed this folder.
    pub fn has_entered(&self, tree: &Tree, ino: Ino) -> bool {
        self.began.is_some() && tree.folder(ino).is_ok_and(|folder| folder.last_walked >= self.began)
    }

    pub fn tidy(&mut self) {
        if self.last_step.is_some_and(|(at, _)| at.elapsed() > STEP) {
            *self = Walk { in_flight: self.in_flight, ..Walk::default() };
        }
    }
}

impl Vfs {
    /// Notes that a folder is being entered. With `is_certain`, its siblings are known to follow.
    pub(super) fn note_visit(self: &Arc<Self>, state: &mut State, ino: Ino, is_certain: bool) {
        let (State { tree, walk, .. }, now, freshness) = (state, Instant::now(), self.options.freshness);
        let (Ok(key), Ok(parent)) = (tree.key(ino), tree.node(ino).map(|node| node.parent)) else { return };
        if freshness.is_zero() || !self.reader.speculates() {
            return;
        }
        walk.tidy();
        if walk.began.is_none() {
            (walk.began, walk.reach, walk.usual_page) = (Some(now), FIRST_REACH, PAGE);
        }
        let follows_sibling =
            walk.last_step.replace((now, parent)).is_some_and(|(_, last)| last == parent && key != walk.position);
        let follows_parent = walk.has_entered(tree, parent);
        let Ok(folder) = tree.folder_mut(ino) else { return };
        let (cost, age) = (std::mem::take(&mut folder.listed_ahead), folder.listed.map(|listed| now - listed));
        (folder.last_walked, walk.position) = (Some(now), key);
        walk.unvisited = walk.unvisited.saturating_sub(cost);
        walk.reach = match age {
            Some(age) if age < freshness / 4 => {
                FURTHEST_REACH.min(self.shared.most_nodes() / 4).min(walk.reach + 2 * cost)
            }
            Some(age) if age < freshness * 3 / 4 => walk.reach,
            _ => walk.reach.saturating_sub(4 * cost).max(PAGE),
        };
        if ino != ROOT && (is_certain || follows_parent || follows_sibling) && walk.opened.insert(parent) {
            walk.enqueue_subfolders(tree, parent);
        }
        self.list_ahead(tree, walk);
    }

    fn list_ahead(self: &Arc<Self>, tree: &mut Tree, walk: &mut Walk) {
        while walk.in_flight < MOST_IN_FLIGHT.min(self.shared.most_pages())
            && walk.unvisited + walk.in_flight * walk.usual_page < walk.reach
        {
            let next = walk.queue.range(walk.position.clone()..).next().or(walk.queue.last_key_value());
            let Some((key, ino)) = next.map(|(key, ino)| (key.clone(), *ino)) else { return };
            walk.queue.remove(&key);
            let Ok(folder) = tree.folder(ino) else { continue };
            let is_behind = folder.last_walked >= walk.began && key != walk.position;
            let is_listed = folder.listed.is_some_and(|listed| listed.elapsed() < self.options.freshness / 2);
            if is_behind || is_listed || folder.is_too_large || tree.is_in_work_folder(ino) || folder.flight.is_some() {
                continue;
            }
            let page = if key == walk.position { AWAITED_PAGE } else { PAGE };
            let Some(flight) = self.start_listing(tree, ino, Scope::Recursive(page)) else { continue };
            walk.in_flight += 1;
            let vfs = self.clone();
            tokio::spawn(async move {
                let covered = flight.landed().await.clone();
                let is_cut_short = covered.as_ref().is_ok_and(|covered| !covered.contains(&ino));
                let own = vfs.take_page(ino, &covered.unwrap_or_default(), is_cut_short);
                let listed = match own {
                    Some(own) => own.landed().await.clone().unwrap_or_default(),
                    None => Vec::new(),
                };
                let State { tree, walk, .. } = &mut *vfs.state.lock();
                walk.in_flight -= 1;
                if is_cut_short && walk.opened.insert(ino) {
                    charge(tree, walk, &listed);
                    walk.enqueue_subfolders(tree, ino);
                }
                vfs.list_ahead(tree, walk);
            });
        }
    }

    /// Books a recursive page. If it did not reach the end, the folder needs a listing of its own.
    fn take_page(
        self: &Arc<Self>,
        ino: Ino,
        covered: &[Ino],
        is_cut_short: bool,
    ) -> Option<Arc<super::listing::Flight>> {
        let State { tree, walk, .. } = &mut *self.state.lock();
        let entries = charge(tree, walk, covered);
        walk.usual_page = (walk.usual_page + if is_cut_short { PAGE } else { entries.max(REQUEST) }) / 2;
        let (folder, most) = (tree.folder(ino).ok().filter(|_| is_cut_short)?, walk.reach.max(PAGE));
        match folder.flight.clone() {
            None if folder.listed < walk.began => self.start_listing(tree, ino, Scope::AtMost(most)),
            flight => flight,
        }
    }
}

/// Counts folders as listed ahead, and says how many entries they have.
fn charge(tree: &mut Tree, walk: &mut Walk, folders: &[Ino]) -> usize {
    let mut entries = 0;
    for &ino in folders {
        let Ok(folder) = tree.folder_mut(ino) else { continue };
        entries += folder.children.len();
        if folder.last_walked < walk.began {
            folder.listed_ahead = folder.children.len() + REQUEST.div_ceil(folders.len());
            walk.unvisited += folder.listed_ahead;
        }
    }
    entries
}
