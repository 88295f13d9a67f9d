//! Making and removing names: mkdir, symlink, link, unlink and rmdir.

use std::sync::Arc;

use super::Vfs;
use super::change::Claim;
use super::handles::Opening;
use super::node::{Ino, Node, Place, ROOT};
use super::stat::{Creator, Entry, Kind};
use super::tree::{Tree, stale};
use crate::error::{Error, ErrorKind, Result};
use crate::write::{self, Action, Draft, Tracked, Urgency, Vacancy, probe_folder};

pub fn exists() -> Error {
    ErrorKind::AlreadyExists.because("the name is taken")
}

fn not_empty() -> Error {
    ErrorKind::NotEmpty.because("the folder is not empty")
}

impl Vfs {
    pub(super) fn new_key(&self, tree: &Tree, parent: Ino, name: &str) -> Result<String> {
        let key = tree.child_key(parent, name)?;
        self.store().check_key(&key).map(|()| key)
    }

    /// The kernel has just looked the name up, so the tree is as fresh about it as it need be.
    pub(super) async fn claim_new_name(self: &Arc<Self>, parent: Ino, name: &str) -> Result<Claim> {
        let claim = self.claim(|tree| Ok(vec![self.new_key(tree, parent, name)?])).await?;
        let is_free = self.state.lock().tree.child(parent, name).is_none();
        if is_free { Ok(claim) } else { Err(exists()) }
    }

    pub(super) fn show_new(&self, tree: &mut Tree, ino: Ino, parent: Ino, name: &str) -> Result<Entry> {
        tree.attach(ino, parent, name);
        tree.node_mut(parent)?.mark_modified();
        tree.node_mut(ino)?.mark_changed();
        self.remember(tree, ino, self.options.freshness)
    }

    pub async fn make_folder(self: &Arc<Self>, parent: Ino, name: &str, creator: Creator) -> Result<Entry> {
        let claim = self.claim_new_name(parent, name).await?;
        let (ino, change) = {
            let tree = &mut self.state.lock().tree;
            let mut node = Node::new(None, true);
            node.local().details = Some(self.new_details(tree, parent, Kind::Folder, creator)?);
            node.mark_modified();
            // What had no name had nothing in it, so its first files need no lookup.
            if let Some(folder) = &mut node.folder {
                (folder.listed, folder.size_hint) = (tree.absent_as_of(parent, name), Some(0));
                folder.is_on_a_path = true;
            }
            let ino = tree.add(node);
            let entry = self.entry_at(tree, ino, claim.keys[0].clone(), Action::SaveFolder, self.urgency())?;
            (ino, self.submit(tree, ino, entry)?)
        };
        self.conclude(change, |tree| self.show_new(tree, ino, parent, name)).await
    }

    /// Makes a symlink to `target`, or with none an empty file.
    pub async fn make_node(
        self: &Arc<Self>,
        parent: Ino,
        name: &str,
        target: Option<&[u8]>,
        creator: Creator,
    ) -> Result<Entry> {
        let claim = self.claim_new_name(parent, name).await?;
        let kind = if target.is_some() { Kind::Symlink } else { Kind::File };
        let (ino, id) = self.add_file(&mut self.state.lock(), parent, kind, creator, Opening::default())?;
        let made = async {
            target.map_or(Ok(()), |target| self.write(id, 0, target, super::Route::ThroughPages))?;
            self.publish(ino, &claim.keys[0], self.urgency(), |tree| self.show_new(tree, ino, parent, name)).await
        };
        let made = made.await;
        drop(claim);
        self.release(id).await;
        made
    }

    /// Stores a file that the service has never had under a name that has to be free.
    /// If that fails, the file is as it was.
    pub(super) async fn publish<T>(
        self: &Arc<Self>,
        ino: Ino,
        key: &str,
        urgency: Urgency,
        show: impl FnOnce(&mut Tree) -> Result<T>,
    ) -> Result<T> {
        let (change, file, edits) = {
            let tree = &mut self.state.lock().tree;
            let mut entry = self.next_version(tree, ino, key.to_owned())?;
            (entry.urgency, entry.is_copy) = (urgency, true);
            entry.is_barrier |= self.options.write_back && urgency == Urgency::Awaited;
            let live = self.enliven(tree, ino)?;
            live.shadows = entry.replaces.take();
            // It counts as unsent until the service has agreed, so that the draft outlives a refusal.
            let file = live.file.clone();
            let edits = file.edit(|draft| {
                draft.is_dirty = true;
                draft.edits()
            });
            (self.submit(tree, ino, entry)?, file, edits)
        };
        self.conclude(change, |tree| {
            file.edit(|draft| draft.is_dirty = draft.edits() != edits);
            show(tree)
        })
        .await
    }

    /// Publishes a copy of a file under a second name. An unnamed file gets its first.
    pub async fn link(self: &Arc<Self>, source: Ino, parent: Ino, name: &str) -> Result<Entry> {
        let claim =
            self.claim(|tree| Ok(vec![self.new_key(tree, parent, name)?, Self::claim_key(tree, source)?])).await?;
        let (held, ticket) = {
            let state = &mut *self.state.lock();
            if state.tree.child(parent, name).is_some() {
                return Err(exists());
            }
            (
                self.add_handle(state, source, Opening::default())?,
                self.enliven(&mut state.tree, source)?.last_ticket.clone(),
            )
        };
        let mut handles = vec![held];
        let linked = async {
            // The copy is made from the stored version, which has to hold still.
            self.log.wait(ticket).await?;
            let ino = self.copy_to_link(&mut self.state.lock(), source, &mut handles)?;
            self.publish(ino, &claim.keys[0], Urgency::Awaited, |tree| self.show_new(tree, ino, parent, name)).await
        };
        let linked = linked.await;
        drop(claim);
        for id in handles {
            self.release(id).await;
        }
        linked.map(|entry| Entry { stat_lasts: std::time::Duration::ZERO, ..entry })
    }

    fn copy_to_link(&self, state: &mut super::State, source: Ino, handles: &mut Vec<super::HandleId>) -> Result<Ino> {
        let original = state.tree.node_mut(source)?;
        original.mark_changed();
        if original.place == Place::Unlinked && original.is_new() {
            return Ok(source);
        }
        let (mut node, mut details) = (Node::new(None, false), original.details());
        Arc::make_mut(&mut details).keep_mtime(self.stat(source, original).mtime);
        (node.local().details, node.local().original) = (Some(details), Some(source));
        let live = self.enliven(&mut state.tree, source)?;
        live.is_linked = true;
        let file = live.file.clone();
        file.spoiled().map_or(Ok(()), Err)?;
        let content = file.edit(Draft::snapshot).lend(file.tracked.stored().as_ref());
        let ino = state.tree.add(node);
        handles.push(self.add_handle(state, ino, Opening::default())?);
        self.enliven(&mut state.tree, ino)?.file.edit(|draft| draft.content = content);
        Ok(ino)
    }

    pub async fn unlink(self: &Arc<Self>, parent: Ino, name: &str) -> Result<()> {
        let _claim = self.claim(|tree| Ok(vec![tree.child_key(parent, name)?])).await?;
        let ino = self.state.lock().tree.child(parent, name).ok_or_else(stale)?;
        let _leaving = self.keep_for_handles(ino).await;
        let change = {
            let tree = &mut self.state.lock().tree;
            if tree.node(ino)?.is_folder() {
                return Err(ErrorKind::IsAFolder.because("it is a folder"));
            }
            let mut entry = self.entry_for(tree, ino, Action::DeleteFile, self.urgency())?;
            entry.file = self.enliven(tree, ino)?.shadows.clone().unwrap_or(entry.file);
            self.submit(tree, ino, entry)?
        };
        self.conclude(change, |tree| self.show_removed(tree, ino, parent)).await
    }

    fn show_removed(self: &Arc<Self>, tree: &mut Tree, ino: Ino, parent: Ino) -> Result<()> {
        tree.node_mut(ino)?.mark_changed();
        tree.detach(ino, Place::Unlinked);
        self.note_departure(tree, parent)
    }

    /// A folder that exists only through its files would go with the last of them.
    pub(super) fn note_departure(self: &Arc<Self>, tree: &mut Tree, ino: Ino) -> Result<()> {
        let Ok(node) = tree.node_mut(ino) else { return Ok(()) };
        node.mark_modified();
        let (is_implied, folder) =
            (node.object.is_none() && node.place == Place::Named && ino != ROOT, tree.folder(ino)?);
        let is_stored = |child: &Ino| tree.node(*child).is_ok_and(|child| !child.is_new());
        if is_implied && folder.slash_marker.is_none() && !folder.children.values().any(is_stored) {
            let entry = self.entry_for(tree, ino, Action::KeepFolder, Urgency::Lazy)?;
            self.submit(tree, ino, entry).into_iter().for_each(|change| self.settle_later(change));
        }
        Ok(())
    }

    pub async fn remove_folder(self: &Arc<Self>, parent: Ino, name: &str) -> Result<()> {
        let ino = self.state.lock().tree.child(parent, name).ok_or_else(stale)?;
        if self.options.write_back {
            let listed = self.ensure_listed(ino, self.cutoff()).await;
            listed.map_err(|error| if error.kind == ErrorKind::TooLarge { not_empty() } else { error })?;
        }
        let _claim = self.claim(|tree| Ok(vec![tree.key(ino)?])).await?;
        // The listing may have been dropped meanwhile, and with it the children.
        let is_listed = self.state.lock().tree.folder(ino)?.listed.is_some();
        self.remove_claimed_folder(ino, if is_listed { self.urgency() } else { Urgency::Awaited }).await
    }

    pub(super) async fn remove_claimed_folder(self: &Arc<Self>, ino: Ino, urgency: Urgency) -> Result<()> {
        let (key, parent, mut slash_marker) = {
            let tree = &self.state.lock().tree;
            let folder = tree.folder(ino)?;
            // An awaited removal asks the service, so only what the service cannot know of counts here.
            if folder.children.values().any(|&child| urgency != Urgency::Awaited || tree.is_ahead(child)) {
                return Err(not_empty());
            }
            (tree.key(ino)?, tree.node(ino)?.parent, folder.slash_marker.clone().map(|(marker, _)| marker))
        };
        if urgency == Urgency::Awaited && !self.store().capabilities().hierarchical {
            if self.options.write_back {
                self.log.drain(&key).await?;
            }
            let Vacancy::Empty(found) = probe_folder(self.store(), &key).await? else { return Err(not_empty()) };
            slash_marker = found;
        }
        if let Some(marker) = slash_marker {
            let key = format!("{key}/");
            let marker = Tracked::new(Some(self.reader.blob(key.clone(), marker)));
            let entry = write::Entry::new(Action::DeleteFile, urgency, marker, key, Arc::default());
            let change = self.submit(&mut self.state.lock().tree, ino, entry)?;
            self.conclude(change, |_| Ok(())).await?;
        }
        let change = {
            let tree = &mut self.state.lock().tree;
            let entry = self.entry_for(tree, ino, Action::DeleteFolder, urgency)?;
            self.submit(tree, ino, entry)?
        };
        self.conclude(change, |tree| self.show_removed(tree, ino, parent)).await
    }
}
