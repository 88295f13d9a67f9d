//! Noticing a program that reads a whole tree in no order, as a training loader does.
//!
//! Nothing says which file comes next, so the only way ahead is a bet: once an eighth of the tree has
//! been read, fetch the rest into the disk cache. A bet that is lost bars the next until reading has
//! earned it back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use rustc_hash::{FxHashMap, FxHashSet};

use super::node::{Ino, Node, ROOT};
use super::sweep::Habits;
use super::tree::Tree;
use super::{State, Vfs};
use crate::store::Tier;

const SHARE_THAT_PROVES: usize = 8;
const FEWEST_FILES: usize = 24;
const MOST_FILES: usize = 400_000;
/// How many folders up the tree may begin.
const LEVELS: usize = 3;
const FILES_IN_FLIGHT: usize = 128;
/// After this long without an open, the program has stopped.
const LAPSES_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Shuffle {
    pub habits: Habits,
    opened: FxHashSet<Ino>,
    /// For each folder, how many files beneath it were opened, and how many of them out of any order.
    tally: FxHashMap<Ino, (usize, usize)>,
    last_open: Option<Instant>,
    bet: Option<Bet>,
}

struct Bet {
    scope: Ino,
    begun: Instant,
    /// The bytes fetched of each file that has not been opened.
    unread: FxHashMap<Ino, u64>,
}

impl Shuffle {
    pub fn has_seen(&self, ino: Ino) -> bool {
        self.opened.contains(&ino)
    }

    /// Whether a bet covers this file.
    pub fn note_open(&mut self, tree: &Tree, ino: Ino, node: &Node) -> bool {
        let bet = self.bet.as_mut().filter(|bet| tree.is_under(ino, bet.scope));
        let is_covered = bet.map(|bet| bet.unread.remove(&ino)).is_some();
        if is_covered || self.bet.is_none() {
            self.last_open = Some(Instant::now());
            self.habits.note_open(ino, node);
            if self.opened.len() < MOST_FILES {
                self.opened.insert(ino);
            }
        }
        is_covered
    }

    /// Starts afresh if the program has stopped, and says how many bytes were fetched for nothing.
    pub fn tidy(&mut self) -> u64 {
        match self.last_open.is_some_and(|last| last.elapsed() > LAPSES_AFTER) {
            true => std::mem::take(self).bet.map_or(0, |bet| bet.unread.values().sum()),
            false => 0,
        }
    }
}

/// About how many files lie beneath a folder, taking unlisted subfolders to be like the listed ones.
fn estimate_files(tree: &Tree, ino: Ino, levels: usize) -> Option<usize> {
    let folder = tree.folder(ino).ok().filter(|folder| folder.listed.is_some())?;
    let subfolders: Vec<_> = folder.children.values().filter(|&&child| tree.folder(child).is_ok()).collect();
    let known: Vec<_> =
        subfolders.iter().filter_map(|&&child| estimate_files(tree, child, levels.checked_sub(1)?)).collect();
    let beneath =
        if subfolders.is_empty() { 0 } else { known.iter().sum::<usize>().checked_div(known.len()).unwrap_or(0) };
    Some(folder.children.len() - subfolders.len() + beneath * subfolders.len())
}

impl Vfs {
    /// Counts a file's first open, and bets if that completes the proof.
    pub(super) fn tally_open(self: &Arc<Self>, state: &mut State, ino: Ino, is_stray: bool) {
        let (tree, shuffle) = (&state.tree, &mut state.sweeps.shuffle);
        let (mut scope, mut count, mut strays) = (ROOT, 0, 0);
        for folder in tree.lineage(ino).skip(1).chain([ROOT]).take(LEVELS) {
            let tally = shuffle.tally.entry(folder).or_default();
            *tally = (tally.0 + 1, tally.1 + usize::from(is_stray));
            // The highest folder whose opens are spread over its subfolders.
            if tally.0 > count * 3 / 2 {
                (scope, (count, strays)) = (folder, *tally);
            }
        }
        // Counting the tree is only worth it now and then.
        let is_due = strays >= FEWEST_FILES.max(count / 2) && count.is_multiple_of((count / 64).next_power_of_two());
        if !is_due || shuffle.bet.is_some() || !self.reader.credit().may_bet() {
            return;
        }
        let shape = shuffle.habits.shape();
        let is_proven =
            estimate_files(tree, scope, LEVELS).is_some_and(|files| files <= MOST_FILES.min(count * SHARE_THAT_PROVES));
        if is_proven && !shape.is_empty() && !shape.is_columnar() && self.shared.cache.budget() > 0 {
            let begun = Instant::now();
            shuffle.bet = Some(Bet { scope, begun, unread: FxHashMap::default() });
            tokio::spawn(self.clone().bet(scope, begun, 2 * count * SHARE_THAT_PROVES, shape));
        }
    }

    async fn bet(self: Arc<Self>, scope: Ino, begun: Instant, most_files: usize, shape: crate::read::Shape) {
        let key = self.state.lock().tree.last_key(scope);
        let Ok(files) = self.files_under(key, (None, most_files), |_, _, ino| Some(ino)).await else { return };
        let mut room = self.shared.cache.budget() / 2;
        let vfs = &self;
        let stake = |ino: Ino| {
            let State { tree, sweeps, .. } = &mut *vfs.state.lock();
            let Shuffle { bet, opened, habits, .. } = &mut sweeps.shuffle;
            let bet = bet.as_mut().filter(|bet| bet.begun == begun)?;
            let node =
                tree.node(ino).ok().filter(|node| !opened.contains(&ino) && habits.takes(node) && !node.is_ahead())?;
            let blob = vfs
                .reader
                .blob(tree.key(ino).ok()?, node.object.clone().filter(|object| object.details.tier == Tier::Hot)?);
            let ranges = shape.ranges(blob.object.size);
            let bytes = ranges.iter().map(|range| range.end - range.start).sum();
            room = room.checked_sub(bytes)?;
            bet.unread.insert(ino, bytes);
            Some(async move {
                for range in ranges {
                    // The program gets the error if it comes to this file.
                    let _ = vfs.reader.warm(&blob, range).await;
                }
            })
        };
        let in_flight = (self.shared.memory_bytes
            / 4
            / shape.ranges(u64::MAX).iter().map(|range| range.end - range.start).sum::<u64>().max(1))
            as usize;
        stream::iter(files.into_iter().filter_map(stake))
            .buffer_unordered(in_flight.clamp(4, FILES_IN_FLIGHT))
            .count()
            .await;
    }
}
