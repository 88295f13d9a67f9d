//! Keeping a mount's memory bounded. It sends nothing to the service.

use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::node::{Folder, Place};
use super::tree::Tree;
use super::{Invalidation, Vfs};

const TICK: Duration = Duration::from_millis(500);
/// While nodes come or go near their limit. A walk adds thousands in this time.
const QUICK_TICK: Duration = Duration::from_millis(25);
/// This many nodes are kept however long they go unused.
const FEW_NODES: usize = 10_000;
const IDLE_AFTER: Duration = Duration::from_secs(30);
/// Even when memory is short, a folder used this lately stays. A large one, which is slow to list again, stays longer.
const IN_USE_FOR: Duration = Duration::from_millis(50);
const LARGE_IN_USE_FOR: Duration = Duration::from_secs(1);

pub async fn run(vfs: Weak<Vfs>) {
    let (mut counted, mut pause, mut last_tidied) = (0, TICK, Instant::now());
    let Some(shared) = vfs.upgrade().map(|vfs| vfs.shared.clone()) else { return };
    loop {
        tokio::time::sleep(pause).await;
        let Some(vfs) = vfs.upgrade() else { break };
        if last_tidied.elapsed() >= TICK {
            vfs.tidy();
            last_tidied = Instant::now();
        }
        let (nodes, held) = vfs.shed_nodes();
        let all = shared.nodes.fetch_add(nodes, Relaxed) + nodes;
        shared.nodes.fetch_sub(counted, Relaxed);
        let is_near_limit = all - counted > shared.most_nodes() / 2;
        pause = if is_near_limit && (nodes != counted || !held.is_empty()) { QUICK_TICK } else { TICK };
        counted = nodes;
        let told = vfs.invalidate(held);
        drop(vfs);
        // A folder's lock may be held for as long as the service is away.
        let _ = tokio::time::timeout(TICK, told).await;
    }
    shared.nodes.fetch_sub(counted, Relaxed);
}

impl Vfs {
    fn tidy(&self) {
        self.reader.tidy();
        self.log.spools.tidy();
        let state = &mut *self.state.lock();
        state.tree.overlay.tidy();
        state.walk.tidy();
        state.sweeps.tidy();
        let unread = state.sweeps.shuffle.tidy();
        self.reader.credit().lose_bet(unread);
    }

    /// Returns how many nodes are left, and the names that the kernel is to let go of.
    fn shed_nodes(&self) -> (usize, Vec<Invalidation>) {
        let state = &mut *self.state.lock();
        let (all, own) = (self.shared.nodes.load(Relaxed), state.tree.nodes.len());
        let is_short = all.max(own) > self.shared.most_nodes() && state.last_pruned.elapsed() > state.rest_from_pruning;
        if own <= FEW_NODES || !(is_short || state.last_pruned.elapsed() > IDLE_AFTER / 4) {
            return (own, Vec::new());
        }
        let unused_for = |size| match size > own / 8 {
            _ if !is_short => IDLE_AFTER,
            true => LARGE_IN_USE_FOR,
            false => IN_USE_FOR,
        };
        let held = prune(&mut state.tree, unused_for, if is_short { own / 2 } else { own - FEW_NODES });
        let left = state.tree.nodes.len();
        // Looking through every node in vain is not worth repeating soon.
        state.rest_from_pruning = if left + FEW_NODES / 10 > own + held.len() { TICK } else { Duration::ZERO };
        state.last_pruned = Instant::now();
        (left, held)
    }
}

/// Empties the folders that were used longest ago of about `wanted` nodes. Returns the names that the
/// kernel holds on to: once it has forgotten them, the next round drops those too.
fn prune(tree: &mut Tree, unused_for: impl Fn(usize) -> Duration, wanted: usize) -> Vec<Invalidation> {
    let is_unused =
        |folder: &Folder| folder.last_used.is_none_or(|used| used.elapsed() > unused_for(folder.children.len()));
    let folders = tree.nodes.iter().filter_map(|(&ino, node)| Some((node.folder.as_ref()?, ino)));
    let idle = folders.filter(|(folder, _)| {
        folder.flight.is_none()
            && ((folder.is_too_large && folder.snapshots == 0) || (folder.handles == 0 && is_unused(folder)))
    });
    // What was listed ahead of a walk is about to be used.
    let mut idle: Vec<_> = idle.map(|(folder, ino)| (folder.listed_ahead > 0, folder.last_used, ino)).collect();
    idle.sort_unstable();
    let (mut held, mut dropped) = (Vec::new(), 0);
    for (.., parent) in idle {
        if dropped + held.len() >= wanted {
            break;
        }
        // Of a folder that is read in pages, the last names are the ones in use.
        let some = |folder: &Folder| {
            Vec::from_iter(folder.children.values().copied().take(if folder.is_too_large {
                wanted
            } else {
                usize::MAX
            }))
        };
        for ino in tree.folder(parent).map(some).unwrap_or_default() {
            let Ok(node) = tree.node(ino) else { continue };
            let is_bare =
                node.folder.as_ref().is_none_or(|folder| folder.children.is_empty() && folder.flight.is_none());
            if node.live.is_some() || !is_bare {
                continue;
            }
            if node.lookups == 0 {
                tree.detach(ino, Place::Replaced);
                tree.folder_mut(parent).into_iter().for_each(|folder| folder.doubt());
                dropped += 1;
            } else if !node.is_folder() {
                // A folder's name stays: it may be someone's working directory.
                held.push(Invalidation::Name(parent, node.name.to_string()));
            }
        }
    }
    tree.nodes.shrink_to_fit();
    held
}
