//! Reading a folder that is too large to hold in memory, a page at a time.

use std::collections::HashSet;
use std::sync::Arc;

use compact_str::CompactString;

use super::Vfs;
use super::node::Ino;
use super::observe::{Intake, may_be_contested_after};
use super::stat::Kind;
use super::tree::{Tree, stale};
use crate::error::{ErrorKind, Result};
use crate::store::ListRequest;

/// Short enough that a page is still fresh when a program asks for its attributes.
const PAGE: usize = 2000;

type Named = (CompactString, Ino, Kind);

/// The part of the folder that a handle has reached.
#[derive(Clone, Default)]
pub struct Window {
    /// How many entries came before these.
    pub first: usize,
    /// With the end of the page before, to which a program may seek back.
    pub entries: Vec<Named>,
    /// Blobs that a folder on the next page may yet win over.
    undecided: Vec<Named>,
    /// A marker holds only for the folder's key at the time.
    marker: Option<(String, String)>,
    is_last: bool,
    /// Names that were not stored yet at the start, and so came first.
    unsent: HashSet<CompactString>,
    /// Names that may come again: a folder's marker and its prefix need not be neighbours.
    repeatable: HashSet<CompactString>,
}

impl Window {
    /// Whether it can say what comes at `index`, if only that nothing does.
    pub fn covers(&self, index: usize) -> bool {
        index >= self.first && (self.is_last || index < self.first + self.entries.len())
    }
}

impl Vfs {
    /// Goes on from `window` to the one that covers `index`.
    pub(super) async fn page_to(self: &Arc<Self>, ino: Ino, window: Option<Window>, index: usize) -> Result<Window> {
        let mut window = match window {
            Some(window) if index < window.first => {
                return Err(ErrorKind::Invalid.because("a folder this large can be read again only from its start"));
            }
            Some(window) => window,
            None => self.unsent_window(&self.state.lock().tree, ino),
        };
        while !window.covers(index) {
            self.turn_page(ino, &mut window).await?;
        }
        Ok(window)
    }

    fn unsent_window(&self, tree: &Tree, ino: Ino) -> Window {
        let nodes = tree.live.iter().filter_map(|&live| Some((live, tree.node(live).ok()?)));
        let unsent = nodes.filter(|(live, node)| node.is_ahead() && tree.child(ino, &node.name) == Some(*live));
        let entries: Vec<_> =
            unsent.map(|(live, node)| (node.name.clone(), live, self.stat(live, node).kind)).collect();
        Window { unsent: entries.iter().map(|(name, ..)| name.clone()).collect(), entries, ..Window::default() }
    }

    async fn turn_page(self: &Arc<Self>, ino: Ino, window: &mut Window) -> Result<()> {
        let inquiry = self.inquire(ino, None).await?;
        let mut intake = Intake::new(ino, &inquiry.key, inquiry.asked);
        let (prefix, marker) = match window.marker.clone() {
            Some((prefix, _)) if prefix != intake.prefix => return Err(stale()),
            marker => (intake.prefix.clone(), marker.map(|(_, marker)| marker)),
        };
        let request = ListRequest { prefix, marker, limit: Some(PAGE), ..ListRequest::default() };
        let page = self.list_page(&request).await?;
        let paths = page.entries.iter().filter_map(|listed| listed.key.strip_prefix(&request.prefix));
        let end = paths.clone().max().map(str::to_owned);
        let names: Vec<CompactString> = paths.map(|path| path.trim_end_matches('/').into()).collect();

        let tree = &mut self.state.lock().tree;
        if !inquiry.is_current(tree) {
            return Err(stale());
        }
        intake.add(tree, self.store(), page.entries, false);
        intake.finish_page(tree);
        let (mut undecided, mut new) = (std::mem::take(&mut window.undecided), Vec::new());
        for name in names {
            let Some((child, Ok(node))) = tree.child(ino, &name).map(|child| (child, tree.node(child))) else {
                continue;
            };
            let was_undecided = undecided.extract_if(.., |(other, ..)| *other == name).count() > 0;
            if was_undecided || (!window.unsent.contains(&name) && window.repeatable.insert(name.clone())) {
                new.push((name, child, self.stat(child, node).kind));
            }
        }
        new.append(&mut undecided);
        let may_come_again =
            |name: &str| page.next.is_some() && end.as_ref().is_none_or(|end| may_be_contested_after(name, end));
        window.undecided =
            new.extract_if(.., |(name, _, kind)| *kind != Kind::Folder && may_come_again(name)).collect();
        window.repeatable.retain(|name| end.as_ref().is_none_or(|end| end.starts_with(name.as_str())));
        window.first += window.entries.drain(..window.entries.len().saturating_sub(PAGE)).count();
        window.entries.append(&mut new);
        (window.is_last, window.marker) = (page.next.is_none(), page.next.map(|marker| (request.prefix, marker)));
        if window.is_last {
            tree.folder_mut(ino)?.is_too_large = window.first + window.entries.len() > self.shared.largest_listing();
        }
        Ok(())
    }
}
