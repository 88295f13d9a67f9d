//! Reading a folder that is too large to hold in memory, a page at a time.

use std::collections::HashSet;
use std::sync::Arc;

use compact_str::CompactString;

use super::Vfs;
use super::node::Ino;
use super::observe::Intake;
use super::stat::Kind;
use super::tree::{Tree, stale};
use crate::error::Result;
use crate::store::ListRequest;

/// Short enough that a page is still fresh when a program asks for its attributes.
const PAGE: usize = 2000;

/// The part of the folder that a handle has reached.
#[derive(Clone, Default)]
pub struct Window {
    /// How many entries came before these.
    pub first: usize,
    pub entries: Vec<(CompactString, Ino, Kind)>,
    marker: Option<String>,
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
        let mut window = match window.filter(|window| index >= window.first) {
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
        let (prefix, marker) = (intake.prefix.clone(), window.marker.clone());
        let request = ListRequest { prefix, marker, limit: Some(PAGE), ..ListRequest::default() };
        let page = self.list_page(&request).await?;
        let name = |key: &str| Some(CompactString::from(key.strip_prefix(&request.prefix)?.trim_end_matches('/')));
        let names: Vec<_> = page.entries.iter().filter_map(|listed| name(&listed.key)).collect();

        let tree = &mut self.state.lock().tree;
        if !inquiry.is_current(tree) {
            return Err(stale());
        }
        intake.add(tree, self.store(), page.entries, false);
        intake.finish_page(tree);
        window.first += window.entries.len();
        window.entries.clear();
        let last = names.iter().max().cloned();
        for name in names {
            let Some((child, Ok(node))) = tree.child(ino, &name).map(|child| (child, tree.node(child))) else {
                continue;
            };
            if !window.unsent.contains(&name) && window.repeatable.insert(name.clone()) {
                window.entries.push((name, child, self.stat(child, node).kind));
            }
        }
        window.repeatable.retain(|name| last.as_ref().is_none_or(|last| last.starts_with(name.as_str())));
        (window.is_last, window.marker) = (page.next.is_none(), page.next);
        if window.is_last {
            tree.folder_mut(ino)?.is_too_large = window.first + window.entries.len() > self.shared.largest_listing();
        }
        Ok(())
    }
}
