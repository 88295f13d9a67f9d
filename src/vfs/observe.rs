//! Bringing the tree in line with what the service has answered. No I/O.

use std::time::Instant;

use super::NAME_MAX;
use super::node::{Ino, Node, Place};
use super::tree::{Tree, join};
use crate::store::{Listed, Object, ObjectKind, Store, prefix};

const MOST_ABSENT_NAMES: usize = 4096;

/// What the service has under one name.
pub enum Sighting {
    Nothing,
    File(Object),
    /// With its marker, if that was seen.
    Folder(Option<Object>),
}

impl From<Object> for Sighting {
    fn from(object: Object) -> Self {
        if object.kind == ObjectKind::Folder { Sighting::Folder(Some(object)) } else { Sighting::File(object) }
    }
}

impl Tree {
    /// Takes in the answer to a request that began at `asked`, and returns the node that has the name now.
    pub fn observe(&mut self, parent: Ino, name: &str, key: &str, sighting: Sighting, asked: Instant) -> Option<Ino> {
        let known = self.child(parent, name);
        if !self.overlay.is_empty() && self.overlay.overtakes(key, asked) {
            return known;
        }
        let Some(ino) = known else {
            let is_outdated = self.absent_as_of(parent, name) > Some(asked);
            return if is_outdated { None } else { self.take_in(parent, name, sighting, asked) };
        };
        let node = self.node_mut(ino).ok()?;
        if node.seen > Some(asked) {
            return known;
        }
        let is_same_answer = node.seen.replace(asked) == Some(asked);
        match sighting {
            Sighting::Folder(None) if node.is_folder() && is_same_answer => {}
            Sighting::Folder(marker) if node.is_folder() => {
                if node.object.as_ref().map(|old| &old.details) != marker.as_ref().map(|new| &new.details) {
                    node.local = None;
                }
                node.object = marker;
            }
            Sighting::File(object)
                if !node.is_folder() && node.object.as_ref().is_some_and(|old| old.version == object.version) =>
            {
                node.object = Some(object);
            }
            // What is being written here stays in view. Its commit will meet the conflict.
            _ if self.is_ahead(ino) => {}
            // A bare prefix may have been empty for a moment between two changes made here.
            _ if self.folder(ino).is_ok() && self.overlay.overtakes_beneath(key, asked) => {}
            _ => {
                self.detach(ino, Place::Replaced);
                self.node_mut(parent).ok()?.mark_modified();
                return self.take_in(parent, name, sighting, asked);
            }
        }
        known
    }

    fn take_in(&mut self, parent: Ino, name: &str, sighting: Sighting, asked: Instant) -> Option<Ino> {
        let was_absent = self.absent_as_of(parent, name).is_some();
        let node = match sighting {
            Sighting::File(object) => Node::new(Some(object), false),
            Sighting::Folder(marker) => Node::new(marker, true),
            Sighting::Nothing => {
                let absent = &mut self.folder_mut(parent).ok()?.absent;
                if absent.len() >= MOST_ABSENT_NAMES {
                    absent.clear();
                }
                absent.insert(name.into(), asked);
                return None;
            }
        };
        if was_absent {
            // Programs that cache a folder's names, as Python's importer does, watch its time.
            self.node_mut(parent).ok()?.mark_modified();
        }
        let ino = self.add(Node { seen: Some(asked), ..node });
        self.attach(ino, parent, name);
        Some(ino)
    }
}

/// The pages of one listing, flat or recursive, in any order.
pub struct Intake {
    folder: Ino,
    /// The folder's key with its slash.
    pub prefix: String,
    asked: Instant,
    /// Blobs whose name is a known folder's, or may be one's on the next page. The folder wins if it turns up on any page.
    contested: Vec<(Ino, String, Object)>,
    /// The folders beneath that the pages have reached into.
    entered: Vec<(Ino, String)>,
}

impl Intake {
    pub fn new(folder: Ino, key: &str, asked: Instant) -> Self {
        Intake { folder, prefix: prefix(key), asked, contested: Vec::new(), entered: Vec::new() }
    }

    pub fn add(&mut self, tree: &mut Tree, store: &dyn Store, entries: Vec<Listed>, is_recursive: bool) {
        let end = entries.iter().map(|listed| &listed.key).max().cloned().unwrap_or_default();
        // Neighbours share their folder.
        let mut last = (self.prefix.clone(), Some(self.folder));
        for Listed { key, object } in
            entries.into_iter().filter(|listed| listed.key.starts_with(&self.prefix)).collect::<Vec<_>>()
        {
            let (path, name) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
            if path != last.0 {
                last = (path.to_owned(), self.descend(tree, store, path, is_recursive));
            }
            let (Some(parent), Some(object)) = (last.1, object) else { continue };
            if name.is_empty() {
                let marker = (!tree.overlay.overtakes(&key, self.asked)).then_some((object, self.asked));
                tree.folder_mut(parent).into_iter().for_each(|folder| folder.slash_marker = marker.clone());
            } else if !can_show(store, &key, name) {
                tracing::debug!(key, "a blob has a name that cannot be shown");
            } else if object.kind == ObjectKind::Folder {
                let folder = tree.observe(parent, name, &key, object.into(), self.asked);
                self.entered.extend(folder.filter(|_| is_recursive).map(|folder| (folder, format!("{key}/"))));
            } else if may_be_contested_after(&key, &end)
                || tree.child(parent, name).is_some_and(|known| tree.folder(known).is_ok())
            {
                self.contested.push((parent, key, object));
            } else {
                tree.observe(parent, name, &key, object.into(), self.asked);
            }
        }
    }

    /// The folder whose key and slash are `path`.
    fn descend(&mut self, tree: &mut Tree, store: &dyn Store, path: &str, is_recursive: bool) -> Option<Ino> {
        let (mut folder, mut end) = (self.folder, self.prefix.len());
        for name in path[end..].split_terminator('/') {
            let key = &path[..end + name.len()];
            end = key.len() + 1;
            folder = can_show(store, key, name)
                .then(|| tree.observe(folder, name, key, Sighting::Folder(None), self.asked))??;
            if tree.folder(folder).is_err() || tree.overlay.has_moved(key, self.asked) {
                return None;
            }
            if is_recursive {
                self.entered.push((folder, path[..end].to_owned()));
            }
        }
        Some(folder)
    }

    /// Ends a page whose entries are needed before the next is read. That one corrects them if need be.
    pub fn finish_page(self, tree: &mut Tree) {
        for (parent, key, object) in self.contested {
            let name = key.rsplit('/').next().unwrap_or(&key);
            if tree.child(parent, name).is_none() {
                tree.observe(parent, name, &key, Sighting::File(object), self.asked);
            }
        }
    }

    /// Ends a listing that has been read whole, or up to the key `cut_at`. Returns the folders that it covers.
    pub fn finish(mut self, tree: &mut Tree, cut_at: Option<&str>) -> Vec<Ino> {
        self.entered.push((self.folder, self.prefix));
        self.entered.sort();
        self.entered.dedup();
        self.entered.retain(|(_, prefix)| cut_at.is_none_or(|cut| prefix.as_str() < cut && !cut.starts_with(prefix)));
        for (parent, key, object) in self.contested {
            let name = key.rsplit('/').next().unwrap_or(&key);
            let has_lost = tree.child(parent, name).and_then(|folder| tree.node(folder).ok()?.seen) >= Some(self.asked);
            if !has_lost && self.entered.iter().any(|(folder, _)| *folder == parent) {
                tree.observe(parent, name, &key, Sighting::File(object), self.asked);
            }
        }
        self.entered
            .retain(|(folder, prefix)| complete(tree, *folder, prefix.trim_end_matches('/'), self.asked).is_some());
        self.entered.into_iter().map(|(folder, _)| folder).collect()
    }
}

/// Removes the children that a whole listing did not show.
fn complete(tree: &mut Tree, ino: Ino, key: &str, asked: Instant) -> Option<()> {
    if tree.overlay.has_moved(key, asked) || tree.node(ino).ok()?.place != Place::Named {
        return None;
    }
    let children = tree.folder(ino).ok().filter(|folder| folder.doubted < Some(asked))?.children.iter();
    let unseen = children.filter(|(_, child)| tree.node(**child).is_ok_and(|node| node.seen < Some(asked)));
    for name in unseen.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        tree.observe(ino, &name, &join(key, &name), Sighting::Nothing, asked);
    }
    let folder = tree.folder_mut(ino).ok()?;
    folder.absent.retain(|_, since| *since > asked);
    folder.slash_marker.take_if(|(_, seen)| *seen < asked);
    folder.listed = folder.listed.max(Some(asked));
    (folder.size_hint, folder.misses, folder.hits) = (Some(folder.children.len()), 0.0, 0);
    folder.last_used = Some(Instant::now());
    Some(())
}

/// Whether `key/` could still follow in a listing that has reached `end`.
pub fn may_be_contested_after(key: &str, end: &str) -> bool {
    end.strip_prefix(key).is_some_and(|rest| rest < "/")
}

/// Whether a path could name this blob, and no other.
pub fn can_show(store: &dyn Store, key: &str, name: &str) -> bool {
    !matches!(name, "" | "." | "..") && name.len() <= NAME_MAX && !name.contains('\0') && store.check_key(key).is_ok()
}

#[cfg(test)]
mod tests {
    use super::super::node::ROOT;
    use super::*;

    #[test]
    fn a_slow_answer_removes_no_folder_above_a_change_that_overtook_it() {
        let mut tree = Tree::default();
        let folder = tree.observe(ROOT, "a", "a", Sighting::Folder(None), Instant::now());
        let asked = tree.overlay.begin_inquiry();
        tree.overlay.begin_change("a/b/c", false);
        tree.overlay.end_change("a/b/c", false);
        assert_eq!(tree.observe(ROOT, "a", "a", Sighting::Nothing, asked), folder);
        let asked = Instant::now() + std::time::Duration::from_millis(1);
        assert_eq!(tree.observe(ROOT, "a", "a", Sighting::Nothing, asked), None);
    }
}
