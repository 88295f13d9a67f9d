//! Finding one name: from what is fresh in the tree, or by the cheapest question that settles it.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Instant;

use super::listing::{Flight, Inquiry, Scope};
use super::node::{Ino, Place, ROOT};
use super::observe::{Intake, Sighting};
use super::stat::Entry;
use super::tree::Tree;
use super::{State, Vfs};
use crate::error::{ErrorKind, Result};
use crate::store::{ListRequest, Listed, Object, ObjectKind};

/// The question "is this a folder?" lists this many entries, which at most doubles its time and
/// gives a small folder's whole listing for nothing.
const PROBE: usize = 100;
/// A folder is listed when its lookups have asked about as long as the listing would take.
const ENTRIES_PER_MISS: usize = 128;
/// While its size is unknown, each miss pays for listing this many entries.
const ENTRIES_RISKED_PER_MISS: usize = 250;
/// A listing that has answered this many lookups, and more in a large folder, is worth renewing.
const HITS_WHEN_BUSY: usize = 3;
/// A program that looks up this many names in folder after folder walks the tree from a list of its own.
const HITS_WHEN_WALKED: usize = 16;

impl Vfs {
    /// Absence is remembered here and not by the kernel, which could not be told in time that a name
    /// has turned out to be taken.
    pub async fn lookup(self: &Arc<Self>, parent: Ino, name: &str, pid: u32) -> Result<Entry> {
        let is_retry = self.state.lock().is_retrying(pid);
        loop {
            let found = self.with_child(parent, name, |state, child, as_of| {
                let Some(ino) = child else {
                    state.retries.remove(&pid);
                    return Err(ErrorKind::NotFound.because("no such name"));
                };
                match state.tree.folder_mut(ino) {
                    Ok(folder) => folder.is_on_a_path = true,
                    Err(_) if is_retry && state.leaving.contains(&ino) => return Ok(Continue(ino)),
                    Err(_) if is_retry => self.hold_for_retry(state, pid, ino)?,
                    Err(_) => {}
                }
                self.remember(&mut state.tree, ino, self.time_left(as_of)).map(Break)
            });
            match found.await? {
                Break(entry) => return Ok(entry),
                Continue(ino) => self.when(|state| (!state.leaving.contains(&ino)).then_some(())).await,
            }
        }
    }

    /// The node of a path below the mount. It is not held, so it may be gone again by the time it is used.
    pub(super) async fn resolve(self: &Arc<Self>, key: &str) -> Result<Ino> {
        let mut at = ROOT;
        for name in key.split('/').filter(|name| !name.is_empty()) {
            let found = self.with_child(at, name, |_, child, _| Ok(child)).await?;
            at = found.ok_or_else(|| ErrorKind::NotFound.because(format!("{key:?} does not exist")))?;
        }
        Ok(at)
    }

    /// Asks about a node's name again, unless it is fresh. The node may lose its name by that.
    pub(super) async fn revalidate(self: &Arc<Self>, ino: Ino) -> Result<()> {
        let named = self
            .state
            .lock()
            .tree
            .node(ino)
            .map(|node| (node.place == Place::Named).then(|| (node.parent, node.name.clone())))?;
        match named {
            Some((parent, name)) if ino != ROOT => self.with_child(parent, &name, |_, _, _| Ok(())).await,
            _ => Ok(()),
        }
    }

    /// Calls `then` with what has the name, and as of when, as soon as that is known freshly enough.
    async fn with_child<T>(
        self: &Arc<Self>,
        parent: Ino,
        name: &str,
        then: impl FnOnce(&mut State, Option<Ino>, Instant) -> Result<T>,
    ) -> Result<T> {
        let (begun, fresh, mut is_first_miss) =
            (Instant::now(), self.cutoff(), parent != ROOT || !self.store().is_fixed(name));
        loop {
            let listing = {
                let state = &mut *self.state.lock();
                let must_ask = state.tree.child(parent, name).is_none() && state.tree.is_in_job_output(parent);
                let cutoff = if must_ask { Some(begun) } else { fresh };
                if let Some(as_of) = self.known(&mut state.tree, parent, name, cutoff)? {
                    self.note_hit(state, parent);
                    self.renew_path(&mut state.tree, parent);
                    let child = state.tree.child(parent, name);
                    return then(state, child, as_of);
                }
                (std::mem::take(&mut is_first_miss) && !must_ask)
                    .then(|| self.note_miss(&mut state.tree, parent, cutoff))
                    .flatten()
            };
            match listing {
                // If it fails, the question below gives the error.
                Some(flight) => drop(flight.landed().await),
                None => self.ask(parent, name).await?,
            }
        }
    }

    /// As of when the tree is right about a name, if that is recent enough.
    fn known(&self, tree: &mut Tree, parent: Ino, name: &str, cutoff: Option<Instant>) -> Result<Option<Instant>> {
        let child = tree.child(parent, name);
        let as_of = match child {
            Some(ino) => tree.node(ino)?.seen,
            None if tree.node(parent)?.place == Place::Named => tree.absent_as_of(parent, name),
            None => None,
        };
        if as_of.is_some() && as_of >= cutoff {
            return Ok(as_of);
        }
        let key = tree.child_key(parent, name)?;
        let node = child.map(|ino| tree.node_mut(ino)).transpose()?;
        if let Some(node) = node {
            if node.is_ahead() {
                return Ok(Some(Instant::now()));
            }
            // A read that was pinned to this version has shown that it is still there.
            let object = node.object.clone().filter(|_| !node.is_folder() && node.seen.is_some());
            let confirmed =
                object.and_then(|object| self.reader.last_confirmed(self.reader.blob(key.clone(), object).id));
            if confirmed.is_some() && confirmed >= cutoff {
                node.seen = confirmed;
                return Ok(confirmed);
            }
        }
        Ok((tree.overlay.is_pending(&key) || self.store().check_key(&key).is_err()).then(Instant::now))
    }

    /// Lists a busy folder again before its listing expires, so that nobody has to wait for that.
    fn note_hit(self: &Arc<Self>, state: &mut State, parent: Ino) {
        let Ok(folder) = state.tree.folder_mut(parent) else { return };
        (folder.last_used, folder.hits) = (Some(Instant::now()), folder.hits + 1);
        let is_busy = folder.hits >= HITS_WHEN_BUSY + folder.children.len() / ENTRIES_PER_MISS;
        let is_walked = folder.hits == HITS_WHEN_WALKED && folder.last_walked.is_none();
        if is_busy && folder.flight.is_none() && self.is_expiring(folder.listed) && self.reader.speculates() {
            self.start_listing(&mut state.tree, parent, Scope::AtMost(usize::MAX));
        }
        if is_walked {
            self.note_visit(state, parent, false);
        }
    }

    /// Asks about the folders on a path in use before they expire. The kernel would stop at each in turn.
    fn renew_path(self: &Arc<Self>, tree: &mut Tree, mut at: Ino) {
        while let Some(node) = tree.node_mut(at).ok().filter(|_| at != ROOT) {
            let parent = node.parent;
            if let Some(folder) = &mut node.folder
                && folder.is_on_a_path
                && node.place == Place::Named
                && self.is_expiring(node.seen)
                && self.reader.speculates()
            {
                folder.is_on_a_path = false;
                let (vfs, name) = (self.clone(), node.name.clone());
                // It counts as the miss that it is to spare, so that one listing renews many siblings.
                self.note_miss(tree, parent, None);
                if tree.folder(parent).is_ok_and(|parent| parent.flight.is_none()) {
                    // If it fails, so will that lookup.
                    tokio::spawn(async move { vfs.ask(parent, &name).await });
                }
            }
            at = parent;
        }
    }

    fn is_expiring(&self, as_of: Option<Instant>) -> bool {
        let freshness = self.options.freshness;
        as_of.is_some_and(|as_of| (freshness * 7 / 10..freshness).contains(&as_of.elapsed()))
    }

    /// Lists a folder whose names are asked for one after another. Returns a listing worth waiting for.
    fn note_miss(self: &Arc<Self>, tree: &mut Tree, parent: Ino, cutoff: Option<Instant>) -> Option<Arc<Flight>> {
        let (folder, now) = (tree.folder_mut(parent).ok()?, Instant::now());
        // A listing only saves the misses that come while it is fresh, so older ones fade at that pace.
        let pause =
            folder.last_miss.replace(now).map_or(1.0, |last| (now - last).div_duration_f32(self.options.freshness));
        folder.misses = folder.misses * (1.0 - pause).max(0.0) + 1.0;
        folder.last_used = Some(now);
        let (misses, size) = (folder.misses.round() as usize, folder.size_hint);
        // A small folder's listing costs no more than the two requests that a new name would.
        let is_due = !folder.is_too_large && misses >= size.map_or(2, |size| 1 + size / ENTRIES_PER_MISS);
        let flight = match folder.flight.clone() {
            None if is_due && self.lists_for_lookups() => {
                let most = (misses * ENTRIES_RISKED_PER_MISS).max(2 * size.unwrap_or(0));
                self.start_listing(tree, parent, Scope::AtMost(most))
            }
            flight => flight,
        };
        flight.filter(|flight| Some(flight.begun) >= cutoff && size.is_some_and(|size| size <= PROBE))
    }

    fn lists_for_lookups(&self) -> bool {
        !self.options.freshness.is_zero() && self.reader.speculates() && self.may_list()
    }

    async fn ask(self: &Arc<Self>, parent: Ino, name: &str) -> Result<()> {
        let inquiry = self.inquire(parent, Some(name)).await?;
        let has_blob = {
            let state = &mut *self.state.lock();
            let known = state.tree.child(parent, name);
            known.into_iter().for_each(|ino| self.read_beside_question(state, ino));
            known.is_some_and(|ino| state.tree.node(ino).is_ok_and(|node| node.object.is_some()))
        };
        // On a flat account a folder may be no more than the start of other names, and then wins over a blob.
        let stat = self.reader.stat(&inquiry.key);
        let (object, beneath) = if self.store().capabilities().hierarchical {
            (stat.await?, None)
        } else if has_blob {
            match stat.await? {
                Some(object) => (Some(object), None),
                None => (None, self.probe(&inquiry).await?),
            }
        } else {
            let (object, beneath) = tokio::join!(stat, self.probe(&inquiry));
            // A credential may list what it may not read, and only the parent's listing then shows the name.
            match (object, beneath?) {
                (Err(_), Some(page)) if !page.0.is_empty() => (None, Some(page)),
                (object, beneath) => (object?, beneath),
            }
        };
        let sighting = self.interpret(name, object, beneath.as_ref().is_some_and(|(entries, _)| !entries.is_empty()));
        let tree = &mut self.state.lock().tree;
        if !inquiry.is_current(tree) {
            return Ok(());
        }
        let found = tree.observe(parent, name, &inquiry.key, sighting, inquiry.asked);
        if let (Some(ino), Some((entries, is_whole))) = (found.filter(|&ino| tree.folder(ino).is_ok()), beneath) {
            let mut intake = Intake::new(ino, &inquiry.key, inquiry.asked);
            intake.add(tree, self.store(), entries, false);
            match is_whole {
                true => drop(intake.finish(tree, None)),
                false => drop(tree.folder_mut(ino)?.size_hint.get_or_insert(4 * PROBE)),
            }
        }
        Ok(())
    }

    fn interpret(&self, name: &str, object: Option<Object>, has_children: bool) -> Sighting {
        match object {
            object if has_children => Sighting::Folder(object.filter(|object| object.kind == ObjectKind::Folder)),
            Some(object) => object.into(),
            // Without listing, a bare prefix cannot be told from nothing, and exact paths have to get
            // past it. Where files can be created, a name with an extension is left free for that.
            None if !self.may_list()
                && !self.store().capabilities().hierarchical
                && (self.options.read_only || !name.contains('.')) =>
            {
                Sighting::Folder(None)
            }
            None => Sighting::Nothing,
        }
    }

    /// The first entries under a name, and whether they are all. `None` where listing is not allowed.
    async fn probe(&self, inquiry: &Inquiry) -> Result<Option<(Vec<Listed>, bool)>> {
        let mut request =
            ListRequest { prefix: format!("{}/", inquiry.key), limit: Some(PROBE), ..ListRequest::default() };
        loop {
            let page = match self.list_page(&request).await {
                Err(error) if error.kind == ErrorKind::Denied => return Ok(None),
                page => page?,
            };
            if !page.entries.is_empty() || page.next.is_none() {
                return Ok(Some((page.entries, page.next.is_none())));
            }
            request.marker = page.next;
        }
    }
}
