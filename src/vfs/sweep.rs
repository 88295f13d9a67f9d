//! Noticing a program that reads file after file in order, and fetching ahead of it.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use compact_str::CompactString;
use lru::LruCache;
use rustc_hash::FxHashMap;

use super::cursor::{Cursor, Step};
use super::foresight::Foresight;
use super::listing::Scope;
use super::node::{Ino, Node, ROOT};
use super::shuffle::Shuffle;
use super::tree::Tree;
use super::{State, Vfs};
use crate::cache::BlobId;
use crate::read::{Reading, Shape};
use crate::store::Tier;

const MOST_SWEEPS: usize = 16;
/// Files opened one after the other before anything is fetched.
const PROOF: usize = 2;
/// In files: how many may be fetched and not yet opened.
const FIRST_WINDOW: usize = 4;
/// For each file that comes late.
const WIDENED_BY: usize = 4;
const WIDEST_WINDOW: usize = 384;
/// Beyond the folder that the program has stayed in so far.
const WINDOW_OUT_OF_SCOPE: usize = 12;
/// A file that is opened sooner than this after it was asked for shows that the window is too narrow.
const SHORT_LEAD: Duration = Duration::from_millis(60);
/// A program may pass over this many files, or threads overtake each other by this many.
const NEAR: usize = 4;
/// A folder this small is swept in whatever order.
const SMALL_FOLDER: usize = 64;
/// Bounds the work under the lock.
const MOST_STEPS: usize = 4096;
const MOST_SAMPLES: usize = 4;
/// A program that opens more kinds of file than this takes them all.
const MOST_EXTENSIONS: usize = 3;
const MOST_KNOWN: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const LAPSES_AFTER: Duration = Duration::from_secs(30);

/// How the latest files were read.
#[derive(Default)]
pub struct Habits {
    closed: VecDeque<Shape>,
    open: VecDeque<(Ino, Arc<Reading>)>,
    extensions: Vec<CompactString>,
}

fn extension(node: &Node) -> &str {
    node.name.rsplit_once('.').map_or("", |(_, extension)| extension)
}

impl Habits {
    pub fn note_open(&mut self, ino: Ino, node: &Node) {
        self.open.retain(|(open, _)| *open != ino);
        self.open.truncate(16 * MOST_SAMPLES);
        node.live.iter().for_each(|live| self.open.push_front((ino, live.file.reading.clone())));
        if !self.takes(node) {
            self.extensions.push(extension(node).into());
        }
    }

    pub fn note_close(&mut self, ino: Ino, reading: &Reading) {
        if let Some(at) = self.open.iter().position(|(open, _)| *open == ino) {
            self.open.remove(at);
            self.closed.truncate(MOST_SAMPLES - 1);
            self.closed.push_front(reading.shape());
        }
    }

    pub fn takes(&self, node: &Node) -> bool {
        self.extensions.len() > MOST_EXTENSIONS || self.extensions.iter().any(|known| known == extension(node))
    }

    /// A file that is still open may yet be read further, so it only counts for its footer and columns.
    pub fn shape(&self) -> Shape {
        let open =
            self.open.iter().take(MOST_SAMPLES).map(|(_, reading)| reading.shape()).filter(Shape::is_read_by_index);
        Shape::typical(&self.closed.iter().cloned().chain(open).collect::<Vec<_>>())
    }
}

struct Sweep {
    id: u64,
    last: Ino,
    last_open: Instant,
    /// The nearest folder above all that it has opened, or is expected to.
    scope: Ino,
    is_reversed: bool,
    streak: usize,
    window: usize,
    cursor: Option<Cursor>,
    is_waiting_for_listing: bool,
    /// Fetched and not yet opened.
    ahead: FxHashMap<Ino, (BlobId, Instant)>,
    /// Opened or fetched.
    known: LruCache<Ino, ()>,
    habits: Habits,
}

#[derive(Default)]
pub struct Sweeps {
    /// The latest first.
    all: VecDeque<Sweep>,
    next_id: u64,
    pub shuffle: Shuffle,
    pub foresight: Foresight,
}

impl Sweeps {
    pub fn note_close(&mut self, ino: Ino, reading: &Reading) {
        self.all
            .iter_mut()
            .map(|sweep| &mut sweep.habits)
            .chain([&mut self.shuffle.habits])
            .for_each(|habits| habits.note_close(ino, reading));
    }

    pub fn tidy(&mut self) {
        self.all.retain(|sweep| sweep.last_open.elapsed() < LAPSES_AFTER);
    }
}

impl Sweep {
    /// The direction in which `ino` follows the last file, if it does.
    fn is_followed_by(&self, tree: &Tree, ino: Ino) -> Option<bool> {
        let (last, node) = (tree.node(self.last).ok()?, tree.node(ino).ok()?);
        let folder = tree.folder(node.parent).ok()?;
        let reaches = |is_reversed: bool| {
            let mut cursor = Cursor::after(tree, self.last, is_reversed)?;
            let steps = (0..2 * SMALL_FOLDER).map(|_| cursor.step(tree)).take_while(|step| !matches!(step, Step::End));
            let files = steps.filter_map(|step| if let Step::File(file) = step { Some(file) } else { None });
            let wanted = files.filter(|&file| file == ino || tree.node(file).is_ok_and(|node| self.habits.takes(node)));
            wanted.take(NEAR).any(|file| file == ino).then_some(is_reversed)
        };
        if last.parent == node.parent && folder.size_hint.is_none_or(|size| size <= SMALL_FOLDER) {
            return Some(
                self.is_reversed && node.name < last.name
                    || self.streak == 0 && node.name < last.name && reaches(true).is_some(),
            );
        }
        // In a tree that is under way, a program may take subfolders before files.
        let is_kin =
            self.window > FIRST_WINDOW && (tree.is_under(ino, last.parent) || tree.is_under(self.last, node.parent));
        reaches(self.is_reversed)
            .or_else(|| reaches(!self.is_reversed))
            .or((is_kin && last.parent != node.parent).then_some(self.is_reversed))
    }
}

impl Vfs {
    pub(super) fn note_open(self: &Arc<Self>, state: &mut State, ino: Ino) {
        let State { tree, sweeps, walk, .. } = state;
        let Some(node) = tree.node(ino).ok().filter(|node| self.reader.speculates() && node.object.is_some()) else {
            return;
        };
        sweeps.foresight.note_open(ino);
        let is_first_open = !sweeps.shuffle.has_seen(ino);
        if sweeps.shuffle.note_open(tree, ino, node) {
            return;
        }
        let mut is_stray = false;
        let foreseen =
            sweeps.all.iter().position(|sweep| sweep.known.contains(&ino) && sweep.last_open.elapsed() < LAPSES_AFTER);
        let mut sweep = match foreseen.and_then(|at| sweeps.all.remove(at)) {
            Some(mut sweep) => {
                let is_late =
                    |(blob, asked): (BlobId, Instant)| asked.elapsed() < SHORT_LEAD || self.reader.is_loading(blob);
                if sweep.ahead.remove(&ino).is_some_and(is_late) {
                    sweep.window = WIDEST_WINDOW.min(sweep.window + WIDENED_BY);
                }
                sweep
            }
            None => {
                let followed =
                    sweeps.all.iter().enumerate().find_map(|(at, sweep)| Some((at, sweep.is_followed_by(tree, ino)?)));
                is_stray = followed.is_none_or(|(at, _)| sweeps.all[at].window <= FIRST_WINDOW);
                match followed.and_then(|(at, is_reversed)| Some((sweeps.all.remove(at)?, is_reversed))) {
                    Some((sweep, is_reversed)) => sweep.redirected(tree, ino, is_reversed),
                    None => sweeps.begin(ino, node.parent),
                }
            }
        };
        (sweep.last, sweep.last_open) = (ino, Instant::now());
        sweep.scope = tree.lineage(sweep.scope).find(|&above| tree.is_under(ino, above)).unwrap_or(ROOT);
        if sweep.streak >= PROOF && sweep.scope == node.parent {
            // A program that came by the folder above is likely to go on with the next one in it.
            let above = tree.node(node.parent).map_or(ROOT, |folder| folder.parent);
            sweep.scope = if walk.has_entered(tree, above) { above } else { sweep.scope };
        }
        sweep.known.put(ino, ());
        sweep.habits.note_open(ino, node);
        let id = sweep.id;
        sweeps.all.push_front(sweep);
        if is_first_open {
            self.tally_open(state, ino, is_stray);
        }
        self.fetch_ahead(state, id);
    }

    fn fetch_ahead(self: &Arc<Self>, state: &mut State, id: u64) {
        let Some(at) = state.sweeps.all.iter().position(|sweep| sweep.id == id) else { return };
        let sweep = &state.sweeps.all[at];
        if sweep.streak < PROOF || sweep.is_waiting_for_listing || sweep.ahead.len() >= sweep.window {
            return;
        }
        let shape = sweep.habits.shape();
        for _ in 0..if shape.is_empty() { 0 } else { MOST_STEPS } {
            let (tree, sweep) = (&state.tree, &mut state.sweeps.all[at]);
            let Some(mut cursor) = sweep.cursor.clone() else { return };
            let is_in_scope = tree.is_under(cursor.folder, sweep.scope);
            if sweep.ahead.len() >= if is_in_scope { sweep.window } else { sweep.window.min(WINDOW_OUT_OF_SCOPE) } {
                return;
            }
            if tree.folder(cursor.folder).is_ok_and(|folder| folder.listed.is_none()) {
                return self.list_for_sweep(state, at, cursor.folder);
            }
            let step = cursor.step(tree);
            if let Step::File(ino) = step
                && !self.fetch_file(tree, sweep, ino, &shape)
            {
                return;
            }
            sweep.cursor = (!matches!(step, Step::End)).then_some(cursor);
            if let (Step::Enter(folder), true) = (step, is_in_scope) {
                self.note_visit(state, folder, true);
            }
        }
    }

    /// False if it has to wait for credit or memory.
    fn fetch_file(&self, tree: &Tree, sweep: &mut Sweep, ino: Ino, shape: &Shape) -> bool {
        let Some(node) = tree.node(ino).ok().filter(|node| !sweep.known.contains(&ino) && sweep.habits.takes(node))
        else {
            return true;
        };
        let (Some(object), Ok(key)) = (node.object.clone(), tree.key(ino)) else { return true };
        // Other tiers bill every read, and the archive refuses it.
        if object.details.tier == Tier::Hot && !node.is_ahead() {
            let blob = self.reader.blob(key, object);
            if !self.reader.prefetch_shape(&blob, shape) {
                return false;
            }
            sweep.ahead.insert(ino, (blob.id, Instant::now()));
            sweep.known.put(ino, ());
        }
        true
    }

    fn list_for_sweep(self: &Arc<Self>, state: &mut State, at: usize, folder: Ino) {
        let (tree, sweep) = (&mut state.tree, &mut state.sweeps.all[at]);
        let most = 250 * (sweep.known.len() + 1);
        let flight = match tree.folder(folder) {
            Ok(known) if known.flight.is_some() => known.flight.clone(),
            Ok(known) if !known.is_too_large && known.size_hint.is_none_or(|size| size < most) && self.may_list() => {
                self.start_listing(tree, folder, Scope::AtMost(most))
            }
            _ => None,
        };
        let (Some(flight), vfs, id) = (flight, self.clone(), sweep.id) else { return };
        sweep.is_waiting_for_listing = true;
        tokio::spawn(async move {
            let has_failed = flight.landed().await.is_err();
            let state = &mut *vfs.state.lock();
            for sweep in state.sweeps.all.iter_mut().filter(|sweep| sweep.id == id) {
                sweep.is_waiting_for_listing = false;
                sweep.cursor.take_if(|_| has_failed || state.tree.key(folder).is_err());
            }
            vfs.fetch_ahead(state, id);
        });
    }
}

impl Sweeps {
    fn begin(&mut self, ino: Ino, folder: Ino) -> Sweep {
        // One that has proved itself outlasts strays.
        if self.all.len() >= MOST_SWEEPS {
            self.all.remove(self.all.iter().rposition(|sweep| sweep.window <= FIRST_WINDOW).unwrap_or(MOST_SWEEPS - 1));
        }
        self.next_id += 1;
        Sweep {
            id: self.next_id,
            last: ino,
            last_open: Instant::now(),
            scope: folder,
            is_reversed: false,
            streak: 0,
            window: FIRST_WINDOW,
            cursor: None,
            is_waiting_for_listing: false,
            ahead: FxHashMap::default(),
            known: LruCache::sparse(MOST_KNOWN),
            habits: Habits::default(),
        }
    }
}

impl Sweep {
    /// The program has gone on to a file that was not foreseen, so the cursor starts again from there.
    fn redirected(mut self, tree: &Tree, ino: Ino, is_reversed: bool) -> Self {
        let is_full = self.ahead.len() >= self.window;
        if is_full {
            // What was fetched has been passed over: fetch less, and in the end nothing until there is new proof.
            self.ahead.clear();
            self.window /= 2;
            if self.window == 0 {
                (self.window, self.streak) = (1, 0);
            }
        }
        self.streak += 1;
        self.is_reversed = is_reversed;
        let parent = tree.node(ino).map_or(ROOT, |node| node.parent);
        let is_small =
            tree.folder(parent).is_ok_and(|folder| folder.size_hint.is_some_and(|size| size <= SMALL_FOLDER));
        self.cursor =
            if is_small { Some(Cursor::at_start(parent, is_reversed)) } else { Cursor::after(tree, ino, is_reversed) };
        self
    }
}
