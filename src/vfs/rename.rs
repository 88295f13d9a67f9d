//! Renaming files and folders.

use std::sync::Arc;

use super::Vfs;
use super::editing::conflict;
use super::names::exists;
use super::node::Ino;
use super::tree::{Tree, stale};
use crate::error::{ErrorKind, Result};
use crate::write::{Action, Entry, Origin, Tracked, Urgency, is_delta_commit, is_within};

struct Rename<'a> {
    ino: Ino,
    from: &'a str,
    to: &'a str,
    new_parent: Ino,
    new_name: &'a str,
    /// What has the new name so far.
    victim: Option<Ino>,
    /// The new name must be free, on every host.
    is_exclusive: bool,
}

impl Vfs {
    pub async fn rename(self: &Arc<Self>, old: (Ino, &str), new: (Ino, &str), no_replace: bool) -> Result<()> {
        let claim =
            self.claim(|tree| Ok(vec![tree.child_key(old.0, old.1)?, self.new_key(tree, new.0, new.1)?])).await?;
        let (from, to) = (&claim.keys[0], &claim.keys[1]);
        let (rename, is_folder, is_new) = {
            let tree = &self.state.lock().tree;
            let (ino, victim) = (tree.child(old.0, old.1).ok_or_else(stale)?, tree.child(new.0, new.1));
            let (node, is_exclusive) = (tree.node(ino)?, no_replace || is_delta_commit(to));
            match victim.map(|victim| tree.node(victim)).transpose()? {
                Some(_) if is_exclusive => return Err(exists()),
                _ if is_within(to, from) => {
                    return Err(ErrorKind::Invalid.because("a folder cannot be moved into itself"));
                }
                Some(victim) if victim.is_folder() && !node.is_folder() => {
                    return Err(ErrorKind::IsAFolder.because("it is a folder"));
                }
                Some(victim) if !victim.is_folder() && node.is_folder() => {
                    return Err(ErrorKind::NotAFolder.because("not a folder"));
                }
                _ => {}
            }
            if node
                .live
                .as_ref()
                .is_some_and(|live| live.file.is_dirty() && live.file.edit(|draft| draft.has_given_up()))
            {
                return Err(ErrorKind::Busy
                    .because("a file that has outgrown the local disk must be closed before it is renamed"));
            }
            (
                Rename { ino, from, to, new_parent: new.0, new_name: new.1, victim, is_exclusive },
                node.is_folder(),
                node.is_new(),
            )
        };
        let (mut is_new, mut _leaving) = (is_new, None);
        if let (Some(victim), false) = (rename.victim, is_folder) {
            _leaving = Some(self.keep_for_handles(victim).await);
            is_new = is_new || self.part_from_stored(rename.ino).await?;
        }
        let outcome = match (is_folder, is_new) {
            (true, _) => self.rename_folder(&rename).await,
            (false, true) => self.rename_new_file(&rename).await,
            (false, false) => self.rename_stored_file(&rename).await,
        };
        outcome.map_err(|error| {
            if rename.is_exclusive && error.kind == ErrorKind::AlreadyExists { error } else { conflict(error) }
        })
    }

    /// A file that is being written afresh has nothing to do with its stored version, which must not
    /// take another file's place. If so, it counts as new from here on, and shadows that version.
    async fn part_from_stored(&self, ino: Ino) -> Result<bool> {
        let rewritten = |tree: &Tree| {
            let live = tree.node(ino).ok()?.live.as_ref().filter(|live| live.file.is_dirty())?;
            let is_afresh = live.file.edit(|draft| draft.content.bytes_where(|origin| *origin == Origin::Stored) == 0);
            is_afresh.then(|| live.last_ticket.clone())
        };
        let Some(ticket) = rewritten(&self.state.lock().tree) else { return Ok(false) };
        self.log.wait(ticket).await?;
        self.when(|state| {
            state
                .tree
                .node(ino)
                .ok()
                .and_then(|node| node.live.as_ref())
                .is_none_or(|live| live.pending == 0)
                .then_some(())
        })
        .await;
        let tree = &mut self.state.lock().tree;
        if rewritten(tree).is_none() {
            return Ok(false);
        }
        let live = self.enliven(tree, ino)?;
        live.shadows = Some(Tracked::new(live.file.tracked.stored()));
        live.file.tracked.update(|standing| standing.stored = None);
        tree.node_mut(ino)?.object = None;
        Ok(true)
    }

    fn show_renamed(self: &Arc<Self>, tree: &mut Tree, rename: &Rename) -> Result<()> {
        let node = tree.node_mut(rename.ino)?;
        node.mark_changed();
        let old_parent = node.parent;
        tree.attach(rename.ino, rename.new_parent, rename.new_name);
        tree.node_mut(rename.new_parent)?.mark_modified();
        rename.victim.into_iter().for_each(|victim| Self::retire(tree, victim));
        self.note_departure(tree, old_parent)
    }

    /// The blob that the new name stands for on the service.
    fn replaced_by(&self, tree: &mut Tree, rename: &Rename) -> Result<Option<Arc<Tracked>>> {
        let Some(victim) = rename.victim else { return Ok(None) };
        let live = self.enliven(tree, victim)?;
        let tracked = live.shadows.clone().unwrap_or_else(|| live.file.tracked.clone());
        Self::retire(tree, victim);
        Ok(Some(tracked))
    }

    async fn rename_stored_file(self: &Arc<Self>, rename: &Rename<'_>) -> Result<()> {
        let mut change = {
            let tree = &mut self.state.lock().tree;
            let urgency = if rename.is_exclusive { Urgency::Awaited } else { self.urgency() };
            let replaces = self.replaced_by(tree, rename)?;
            let mut entry = Entry {
                from: Some(rename.from.to_owned()),
                replaces,
                is_barrier: self.options.write_back && (rename.is_exclusive || tree.node(rename.ino)?.size() == 0),
                ..self.entry_for(tree, rename.ino, Action::SaveFile, urgency)?
            };
            entry.key = rename.to.to_owned();
            self.keep_time_through_copy(tree, rename.ino, &mut entry)?;
            self.submit(tree, rename.ino, entry)?
        };
        change.may_replace = !rename.is_exclusive;
        self.conclude(change, |tree| self.show_renamed(tree, rename)).await
    }

    fn keep_time_through_copy(&self, tree: &Tree, ino: Ino, entry: &mut Entry) -> Result<()> {
        if !self.store().capabilities().hierarchical {
            Arc::make_mut(&mut entry.details).keep_mtime(self.stat(ino, tree.node(ino)?).mtime);
        }
        Ok(())
    }

    /// A file that has never been committed has nothing to move, and takes its name at its first commit.
    async fn rename_new_file(self: &Arc<Self>, rename: &Rename<'_>) -> Result<()> {
        let shadowed = self.enliven(&mut self.state.lock().tree, rename.ino)?.shadows.clone();
        if rename.is_exclusive {
            self.publish(rename.ino, rename.to, Urgency::Awaited, |tree| self.show_renamed(tree, rename)).await?;
        }
        if let Some(file) = shadowed {
            let entry = Entry::new(Action::DeleteFile, self.urgency(), file, rename.from.to_owned(), Arc::default());
            // Booked on a node of its own, as the renamed file still counts as never sent.
            let change = {
                let tree = &mut self.state.lock().tree;
                let stand_in = tree.add(super::node::Node::new(None, false));
                self.submit(tree, stand_in, entry)?
            };
            self.conclude(change, |_| Ok(())).await?;
        }
        let tree = &mut self.state.lock().tree;
        self.enliven(tree, rename.ino)?.shadows = self.replaced_by(tree, rename)?;
        if rename.is_exclusive { Ok(()) } else { self.show_renamed(tree, rename) }
    }

    /// Waits for the service in both modes, so that no unsent change ever has to be given a new key.
    async fn rename_folder(self: &Arc<Self>, rename: &Rename<'_>) -> Result<()> {
        if let Some(victim) = rename.victim {
            self.remove_claimed_folder(victim, Urgency::Awaited).await?;
        }
        self.log.outwait(rename.from, false).await?;
        let change = {
            let tree = &mut self.state.lock().tree;
            let mut entry = self.entry_for(tree, rename.ino, Action::MoveFolder, Urgency::Awaited)?;
            entry.from = Some(std::mem::replace(&mut entry.key, rename.to.to_owned()));
            self.keep_time_through_copy(tree, rename.ino, &mut entry)?;
            self.submit(tree, rename.ino, entry)?
        };
        self.conclude(change, |tree| {
            self.follow_folder(tree, rename);
            tree.doubt(rename.ino);
            self.show_renamed(tree, rename)
        })
        .await
    }

    /// Open files get the new keys. On a flat account only those that were opened after their blob had moved still need to.
    fn follow_folder(&self, tree: &Tree, rename: &Rename) {
        let lives = tree.live.iter().filter_map(|&ino| tree.node(ino).ok()?.live.as_ref());
        for tracked in lives.flat_map(|live| [&live.file.tracked].into_iter().chain(&live.shadows)) {
            tracked.update(|standing| {
                for blob in standing.stored.iter_mut().filter(|blob| is_within(&blob.key, rename.from)) {
                    *blob = self
                        .reader
                        .blob(format!("{}{}", rename.to, &blob.key[rename.from.len()..]), blob.object.clone());
                }
            });
        }
    }
}
