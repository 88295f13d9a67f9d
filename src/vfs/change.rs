//! What every change goes through: claim its names, submit an entry, and settle the tree afterwards.

use std::sync::Arc;
use std::time::Instant;

use super::file::File;
use super::node::{Ino, Live, Place};
use super::tree::Tree;
use super::{Invalidation, Vfs};
use crate::error::{ErrorKind, Result};
use crate::read::Blob;
use crate::write::{Action, Entry, Observer, Ticket, Urgency, is_within};

/// The right to change some names and all beneath them. While it is held, their keys stay what they are.
pub struct Claim {
    vfs: Arc<Vfs>,
    id: u64,
    pub keys: Vec<String>,
}

impl Drop for Claim {
    /// Takes the state's lock, so a claim has to outlive any guard of it.
    fn drop(&mut self) {
        self.vfs.state.lock().claims.retain(|(id, _)| *id != self.id);
        self.vfs.changed.notify_waiters();
    }
}

/// An entry in the log, and what the tree has to be told when it ends.
#[must_use]
pub struct Submitted {
    ino: Ino,
    keys: Vec<String>,
    action: Action,
    urgency: Urgency,
    at: Instant,
    ticket: Ticket,
    /// A name that turns out to be taken is a conflict, and no plain "exists".
    pub may_replace: bool,
}

impl Vfs {
    /// How soon an ordinary change has to reach the service.
    pub(super) fn urgency(&self) -> Urgency {
        if self.options.write_back { Urgency::Soon } else { Urgency::Awaited }
    }

    /// For a new change, which waits while the log is full.
    pub(super) async fn claim(self: &Arc<Self>, keys_in: impl Fn(&Tree) -> Result<Vec<String>>) -> Result<Claim> {
        self.log.admit().await?;
        self.claim_admitted(keys_in).await
    }

    /// Waits for earlier claims at and above the keys, and then for those beneath them.
    pub(super) async fn claim_admitted(
        self: &Arc<Self>,
        keys_in: impl Fn(&Tree) -> Result<Vec<String>>,
    ) -> Result<Claim> {
        if self.options.read_only {
            return Err(ErrorKind::ReadOnly.because("the mount is read-only"));
        }
        let claim = self.when(|state| {
            let keys = match keys_in(&state.tree) {
                Ok(keys) => keys,
                Err(error) => return Some(Err(error)),
            };
            if keys.iter().any(|key| state.claims.iter().any(|(_, held)| is_within(key, held))) {
                return None;
            }
            state.next_handle += 1;
            state.claims.extend(keys.iter().map(|key| (state.next_handle, key.clone())));
            Some(Ok(Claim { vfs: self.clone(), id: state.next_handle, keys }))
        });
        let claim = claim.await?;
        let is_beneath =
            |(id, held): &(u64, String)| *id < claim.id && claim.keys.iter().any(|key| is_within(held, key));
        self.when(|state| (!state.claims.iter().any(is_beneath)).then_some(())).await;
        self.repay_borrowers(&claim.keys).await?;
        Ok(claim)
    }

    /// The right to change one node and nothing beneath it, whether or not it has a name.
    pub(super) async fn claim_node(self: &Arc<Self>, ino: Ino) -> Result<Claim> {
        self.claim(|tree| Ok(vec![Self::claim_key(tree, ino)?])).await
    }

    pub(super) fn claim_key(tree: &Tree, ino: Ino) -> Result<String> {
        // No name has a NUL in it.
        Ok(match tree.key(ino) {
            Ok(key) if tree.node(ino)?.is_folder() => format!("{key}/\0"),
            Ok(key) => key,
            Err(_) => format!("\0{ino}"),
        })
    }

    /// A node's live state, which it gets now if it has none.
    pub(super) fn enliven<'t>(&self, tree: &'t mut Tree, ino: Ino) -> Result<&'t mut Live> {
        let node = tree.node(ino)?;
        if node.live.is_none() {
            let stored = node.object.clone().map(|object| tree.key(ino).map(|key| self.reader.blob(key, object)));
            let file = File::new(stored.transpose().map_err(|_| super::tree::stale())?);
            let live = Live {
                file,
                handles: 0,
                writers: 0,
                pending: 0,
                last_ticket: None,
                shadows: None,
                is_exclusive: false,
                is_linked: false,
            };
            tree.node_mut(ino)?.live = Some(Box::new(live));
            tree.live.insert(ino);
        }
        tree.node_mut(ino)?.live.as_deref_mut().ok_or_else(super::tree::stale)
    }

    /// Drops a node's live state once it is closed and all its changes have ended.
    pub(super) fn retire(tree: &mut Tree, ino: Ino) {
        if tree
            .node_mut(ino)
            .is_ok_and(|node| node.live.take_if(|live| live.handles == 0 && live.pending == 0).is_some())
        {
            tree.live.remove(&ino);
            tree.collect(ino);
        }
    }

    /// An entry for a node under its present name, with its present details.
    pub(super) fn entry_for(&self, tree: &mut Tree, ino: Ino, action: Action, urgency: Urgency) -> Result<Entry> {
        let key = tree.key(ino)?;
        self.entry_at(tree, ino, key, action, urgency)
    }

    pub(super) fn entry_at(
        &self,
        tree: &mut Tree,
        ino: Ino,
        key: String,
        action: Action,
        urgency: Urgency,
    ) -> Result<Entry> {
        let tracked = self.enliven(tree, ino)?.file.tracked.clone();
        Ok(Entry::new(action, urgency, tracked, key, tree.node(ino)?.details()))
    }

    pub(super) fn submit(&self, tree: &mut Tree, ino: Ino, entry: Entry) -> Result<Submitted> {
        let (keys, action, urgency): (Vec<_>, _, _) =
            (entry.keys().map(str::to_owned).collect(), entry.action, entry.urgency);
        let at = Instant::now();
        let ticket = self.log.submit(entry).inspect_err(|_| Self::retire(tree, ino))?;
        keys.iter().for_each(|key| tree.overlay.begin_change(key, action == Action::MoveFolder));
        let live = self.enliven(tree, ino)?;
        live.pending += 1;
        if urgency != Urgency::Awaited {
            live.last_ticket = Some(ticket.clone());
        }
        Ok(Submitted { ino, keys, action, urgency, at, ticket, may_replace: false })
    }

    /// Waits for the service if the change is awaited, and then has `show` make it in the tree.
    pub(super) async fn conclude<T>(
        self: &Arc<Self>,
        change: Submitted,
        show: impl FnOnce(&mut Tree) -> Result<T>,
    ) -> Result<T> {
        if change.urgency != Urgency::Awaited {
            let shown = show(&mut self.state.lock().tree);
            self.settle_later(change);
            return shown;
        }
        let outcome = change.ticket.outcome().await;
        let state = &mut *self.state.lock();
        let tree = &mut state.tree;
        let shown = outcome.clone().and_then(|()| show(tree));
        if let Err(error) = &outcome {
            self.resend_details(tree, change.ino);
            // The kernel repeats a call that gets ESTALE. It has to meet the same refusal, or it
            // would take the other host's version for ours and destroy it without a word.
            let is_conflict =
                error.kind == ErrorKind::Changed || (error.kind == ErrorKind::AlreadyExists && change.may_replace);
            let is_first = state.last_refused.replace(change.keys.clone()).as_ref() != Some(&change.keys);
            if !(is_conflict && is_first) {
                for key in &change.keys {
                    tree.doubt_key(key);
                }
                state.last_refused = None;
            }
        }
        self.settle(tree, change, &outcome);
        shown
    }

    /// A refused entry may have absorbed a change of attributes, which still has to be made.
    fn resend_details(self: &Arc<Self>, tree: &mut Tree, ino: Ino) {
        let Ok(node) = tree.node(ino) else { return };
        let is_sound = node.live.as_ref().is_some_and(|live| live.file.tracked.standing().failure.is_none());
        let is_unsent = node.object.as_ref().is_some_and(|stored| stored.details.metadata != node.details().metadata);
        if is_sound && is_unsent && !node.is_dirty() && node.place == Place::Named {
            let details = node.details();
            self.save_details(tree, ino, details)
                .unwrap_or_else(|error| tracing::error!(%error, "attributes were not stored"));
        }
    }

    pub(super) fn settle_later(self: &Arc<Self>, change: Submitted) {
        let vfs = self.clone();
        change.ticket.clone().then(move |outcome| vfs.settle(&mut vfs.state.lock().tree, change, &outcome));
    }

    fn settle(&self, tree: &mut Tree, change: Submitted, outcome: &Result<()>) {
        change.keys.iter().for_each(|key| tree.overlay.end_change(key, change.action == Action::MoveFolder));
        self.changed.notify_waiters();
        let Ok(node) = tree.node_mut(change.ino) else { return };
        let Some(live) = &mut node.live else { return };
        live.pending -= 1;
        let (standing, is_idle) = (live.file.tracked.standing(), live.pending == 0);
        if standing.failure.is_none() {
            live.file.catch_up(is_idle);
            if is_idle && !live.file.is_dirty() && node.place == Place::Named {
                node.local.iter_mut().for_each(|local| local.details = None);
            }
            if let Some(blob) = standing.stored {
                node.object = Some(blob.object.clone());
            }
            // A change that needed no request has shown nothing.
            if outcome.is_ok() && change.urgency != Urgency::Lazy && change.action != Action::MoveFolder {
                node.seen = node.seen.max(Some(change.at));
            }
        }
        if standing.failure.is_some() || (outcome.is_err() && change.urgency != Urgency::Awaited) {
            self.abandon(tree, change.ino, &change.keys);
        }
        Self::retire(tree, change.ino);
    }

    /// Gives up this host's picture of a node and its names for whatever the service has.
    pub(super) fn abandon(&self, tree: &mut Tree, ino: Ino, keys: &[String]) {
        let has_parted = tree.node(ino).is_ok_and(|node| {
            let failed = |live: &Live| live.file.tracked.standing().failure.is_some() || live.file.spoiled().is_some();
            node.place == Place::Named && !node.is_folder() && node.live.as_deref().is_some_and(failed)
        });
        let mut names: Vec<_> = tree.node(ino).iter().map(|node| tree.invalidation(node.parent, &node.name)).collect();
        for key in keys {
            names.extend(tree.doubt_key(key).map(|(parent, name)| tree.invalidation(parent, name)));
        }
        tree.doubt(ino);
        if has_parted {
            let parent = tree.node(ino).map(|node| node.parent);
            parent.and_then(|parent| tree.folder_mut(parent)).into_iter().for_each(|folder| folder.doubt());
            tree.detach(ino, Place::Replaced);
        } else if let Ok(node) = tree.node_mut(ino) {
            node.local.take_if(|_| !node.live.as_ref().is_some_and(|live| live.pending > 0 || live.file.is_dirty()));
            names.push(Invalidation::Attributes(ino));
        }
        drop(self.invalidate(names));
    }
}

impl Observer for Vfs {
    fn blob_moved(&self, old: &Blob, new: &Arc<Blob>) {
        let tree = &mut self.state.lock().tree;
        let Some(Ok(node)) = tree.find(&old.key).map(|ino| tree.node_mut(ino)) else { return };
        if node.object.as_ref().is_some_and(|object| object.version == old.object.version) {
            node.object = Some(new.object.clone());
        }
        for tracked in node.live.iter().flat_map(|live| [&live.file.tracked].into_iter().chain(&live.shadows)) {
            tracked.update(|standing| {
                standing.stored.iter_mut().filter(|blob| blob.id == old.id).for_each(|blob| *blob = new.clone())
            });
        }
    }
}
