//! A mount's nodes and their names. No I/O.

use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Invalidation;
use super::jobs::is_work_folder;
use super::node::{Folder, Ino, Node, Place, ROOT};
use super::overlay::Overlay;
use crate::error::{Error, ErrorKind, Result};

pub struct Tree {
    pub nodes: FxHashMap<Ino, Box<Node>>,
    /// The nodes that have `live` state.
    pub live: FxHashSet<Ino>,
    pub overlay: Overlay,
    next_ino: Ino,
}

pub fn stale() -> Error {
    ErrorKind::Changed.because("it has been replaced or removed")
}

pub fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.to_owned() } else { format!("{folder}/{name}") }
}

impl Default for Tree {
    fn default() -> Self {
        let root = Node { place: Place::Named, lookups: 1, ..Node::new(None, true) };
        let nodes = [(ROOT, Box::new(root))].into_iter().collect();
        Tree { nodes, live: FxHashSet::default(), overlay: Overlay::default(), next_ino: ROOT + 1 }
    }
}

impl Tree {
    pub fn node(&self, ino: Ino) -> Result<&Node> {
        self.nodes.get(&ino).map(Box::as_ref).ok_or_else(stale)
    }

    pub fn node_mut(&mut self, ino: Ino) -> Result<&mut Node> {
        self.nodes.get_mut(&ino).map(Box::as_mut).ok_or_else(stale)
    }

    pub fn folder(&self, ino: Ino) -> Result<&Folder> {
        self.node(ino)?.folder.as_deref().ok_or_else(|| ErrorKind::NotAFolder.because("not a folder"))
    }

    pub fn folder_mut(&mut self, ino: Ino) -> Result<&mut Folder> {
        self.node_mut(ino)?.folder.as_deref_mut().ok_or_else(|| ErrorKind::NotAFolder.because("not a folder"))
    }

    pub fn child(&self, parent: Ino, name: &str) -> Option<Ino> {
        self.folder(parent).ok()?.children.get(name).copied()
    }

    /// The node itself and the folders above it, without the root.
    pub fn lineage(&self, ino: Ino) -> impl Iterator<Item = Ino> {
        std::iter::successors(Some(ino), |ino| Some(self.nodes.get(ino)?.parent)).take_while(|&ino| ino != ROOT)
    }

    pub fn is_under(&self, ino: Ino, folder: Ino) -> bool {
        folder == ROOT || self.lineage(ino).any(|above| above == folder)
    }

    pub fn key(&self, ino: Ino) -> Result<String> {
        match self.node(ino)?.place {
            Place::Named => {}
            Place::Replaced => return Err(stale()),
            Place::Unlinked => return Err(ErrorKind::NotFound.because("it has been removed")),
        }
        Ok(self.last_key(ino))
    }

    /// The key that a node has, or had when it lost its name.
    pub fn last_key(&self, ino: Ino) -> String {
        let mut names: Vec<&str> =
            self.lineage(ino).filter_map(|ino| Some(self.nodes.get(&ino)?.name.as_str())).collect();
        names.reverse();
        names.join("/")
    }

    pub fn child_key(&self, parent: Ino, name: &str) -> Result<String> {
        Ok(join(&self.key(parent)?, name))
    }

    /// The nodes along `key`, the root first, as far as they are known.
    pub fn trail(&self, key: &str) -> Vec<Ino> {
        let mut at = ROOT;
        let below = key.split('/').map_while(|name| self.child(at, name).inspect(|&child| at = child));
        [ROOT].into_iter().chain(below).collect()
    }

    pub fn find(&self, key: &str) -> Option<Ino> {
        key.split('/').filter(|name| !name.is_empty()).try_fold(ROOT, |at, name| self.child(at, name))
    }

    /// The node and all that is known beneath it.
    pub fn subtree(&self, ino: Ino) -> Vec<Ino> {
        let (mut all, mut next) = (vec![ino], 0);
        while let Some(&ino) = all.get(next) {
            all.extend(
                self.nodes.get(&ino).iter().flat_map(|node| &node.folder).flat_map(|folder| folder.children.values()),
            );
            next += 1;
        }
        all
    }

    /// Adds a node that has no name yet.
    pub fn add(&mut self, node: Node) -> Ino {
        self.next_ino += 1;
        self.nodes.insert(self.next_ino, Box::new(node));
        self.next_ino
    }

    /// Gives a node its one name. Whatever had that name is unlinked.
    pub fn attach(&mut self, ino: Ino, parent: Ino, name: &str) {
        self.leave_folder(ino);
        if let Some(occupant) = self.child(parent, name) {
            self.detach(occupant, Place::Unlinked);
        }
        let is_parent_named = self.node(parent).is_ok_and(|parent| parent.place == Place::Named);
        let Ok(node) = self.node_mut(ino) else { return };
        (node.parent, node.name, node.place) = (parent, name.into(), Place::Named);
        match self.folder_mut(parent) {
            Ok(folder) if is_parent_named => {
                folder.children.insert(name.into(), ino);
                folder.is_job_output |= is_work_folder(name);
                if !folder.absent.is_empty() {
                    folder.absent.remove(name);
                }
            }
            _ => self.detach(ino, Place::Replaced),
        }
    }

    /// Takes the name from a node, and from all beneath it.
    pub fn detach(&mut self, ino: Ino, place: Place) {
        self.leave_folder(ino);
        for below in self.subtree(ino) {
            let Ok(node) = self.node_mut(below) else { continue };
            node.place = if below == ino { place } else { Place::Replaced };
            node.folder.iter_mut().for_each(|folder| folder.children.clear());
            self.collect(below);
        }
    }

    fn leave_folder(&mut self, ino: Ino) {
        let Some(node) = self.node(ino).ok().filter(|node| node.place == Place::Named) else { return };
        let (parent, name) = (node.parent, node.name.clone());
        if let Ok(folder) = self.folder_mut(parent) {
            folder.children.remove(&name);
        }
    }

    /// Drops a node that nothing can reach any more.
    pub fn collect(&mut self, ino: Ino) {
        if self.node(ino).is_ok_and(|node| node.place != Place::Named && node.lookups == 0 && node.live.is_none()) {
            self.nodes.remove(&ino);
        }
    }

    /// Whether this host has unsent changes to the node or beneath it, so that the service knows less.
    pub fn is_ahead(&self, ino: Ino) -> bool {
        let is_ahead_beneath = |&live: &Ino| {
            self.node(live).is_ok_and(|node| node.is_ahead() && node.place == Place::Named) && self.is_under(live, ino)
        };
        self.node(ino).is_ok_and(|node| node.is_ahead() || (node.is_folder() && self.live.iter().any(is_ahead_beneath)))
    }

    /// As of when a name that has no node is known to be free.
    pub fn absent_as_of(&self, parent: Ino, name: &str) -> Option<Instant> {
        let folder = self.folder(parent).ok()?;
        folder.listed.max(folder.absent.get(name).copied())
    }

    /// Makes the next use of a node, and of all beneath it, ask the service.
    pub fn doubt(&mut self, ino: Ino) {
        if let Ok(parent) = self.node(ino).map(|node| node.parent).and_then(|parent| self.folder_mut(parent)) {
            parent.doubted = Some(Instant::now());
        }
        for below in self.subtree(ino) {
            let Ok(node) = self.node_mut(below) else { continue };
            node.seen = None;
            node.folder.iter_mut().for_each(|folder| folder.doubt());
        }
    }

    pub fn invalidation(&self, parent: Ino, name: &str) -> Invalidation {
        match self.child(parent, name).is_some_and(|ino| self.folder(ino).is_ok()) {
            true => Invalidation::FolderName(parent, name.to_owned()),
            false => Invalidation::Name(parent, name.to_owned()),
        }
    }

    /// As `doubt`, for a name, whether or not it has a node. Returns the nearest folder and the name in it.
    pub fn doubt_key<'k>(&mut self, key: &'k str) -> Option<(Ino, &'k str)> {
        self.find(key).into_iter().for_each(|ino| self.doubt(ino));
        let (parent, name) = self.trail(key).into_iter().zip(key.split('/')).last().filter(|_| !key.is_empty())?;
        self.folder_mut(parent).ok()?.doubt();
        Some((parent, name))
    }
}

impl Folder {
    pub fn doubt(&mut self) {
        (self.listed, self.doubted) = (None, Some(Instant::now()));
        self.absent.clear();
    }
}
