//! Keeping a mount's memory bounded. It sends nothing to the service.

use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::node::{Ino, Place};
use super::tree::Tree;
use super::{Invalidation, Vfs};

const TICK: Duration = Duration::from_millis(500);
/// The share of the memory budget that one node stands for, with room for long names and for growth between ticks.
const BUDGET_PER_NODE: u64 = 1200;
/// This many nodes are kept however long they go unused.
const FEW_NODES: usize = 10_000;
const IDLE_AFTER: Duration = Duration::from_secs(30);
/// Even when memory is short, a folder used this lately stays.
const IN_USE_FOR: Duration = Duration::from_secs(1);

pub async fn run(vfs: Weak<Vfs>) {
    let mut counted = 0;
    let Some(shared) = vfs.upgrade().map(|vfs| vfs.shared.clone()) else { return };
    loop {
        tokio::time::sleep(TICK).await;
        let nodes = vfs.upgrade().map(|vfs| vfs.tidy());
        shared.nodes.fetch_add(nodes.unwrap_or(0), Relaxed);
        shared.nodes.fetch_sub(std::mem::replace(&mut counted, nodes.unwrap_or(0)), Relaxed);
        if nodes.is_none() {
            return;
        }
    }
}

impl Vfs {
    /// Returns how many nodes are left.
    fn tidy(&self) -> usize {
        self.reader.tidy();
        self.log.spools.tidy();
        let state = &mut *self.state.lock();
        state.tree.overlay.tidy();
        state.walk.tidy();
        state.sweeps.tidy();
        let unread = state.sweeps.shuffle.tidy();
        self.reader.credit().lose_bet(unread);

        let (all, own) = (self.shared.nodes.load(Relaxed), state.tree.nodes.len());
        let most = (self.shared.memory_bytes / BUDGET_PER_NODE) as usize;
        let is_short = all.max(own) > most;
        if own > FEW_NODES && (is_short || state.last_pruned.elapsed() > IDLE_AFTER / 4) {
            state.last_pruned = Instant::now();
            let (unused_for, keep) = if is_short { (IN_USE_FOR, own * 3 / 4) } else { (IDLE_AFTER, FEW_NODES) };
            drop(self.invalidate(prune(&mut state.tree, unused_for, own - keep)));
        }
        state.tree.nodes.len()
    }
}

/// Empties the folders that were used longest ago of about `wanted` nodes. Returns the names that the
/// kernel holds on to: once it has forgotten them, the next round drops those too.
fn prune(tree: &mut Tree, unused_for: Duration, wanted: usize) -> Vec<Invalidation> {
    let is_unused = |used: Option<Instant>| used.is_none_or(|used| used.elapsed() > unused_for);
    let folders = tree.nodes.iter().filter_map(|(&ino, node)| Some((node.folder.as_ref()?, ino)));
    let idle =
        folders.filter(|(folder, _)| folder.handles == 0 && folder.flight.is_none() && is_unused(folder.last_used));
    let mut idle: Vec<(Option<Instant>, Ino)> = idle.map(|(folder, ino)| (folder.last_used, ino)).collect();
    idle.sort_unstable();
    let (mut held, mut dropped) = (Vec::new(), 0);
    for (_, parent) in idle {
        if dropped + held.len() >= wanted {
            break;
        }
        for ino in
            tree.folder(parent).map(|folder| Vec::from_iter(folder.children.values().copied())).unwrap_or_default()
        {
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
