//! Reading a file while its name is still being confirmed, for a program that opens what it looks up.

use std::collections::VecDeque;
use std::sync::Arc;

use super::node::Ino;
use super::{State, Vfs};
use crate::store::Tier;

/// Each confirmed file that is not opened costs one, and each that is earns one.
const TRUST_NEEDED: i32 = 3;
const MOST_TRUST: i32 = 64;

#[derive(Default)]
pub struct Foresight {
    /// The files last asked about, the latest first.
    asked: VecDeque<Ino>,
    trust: i32,
}

impl Foresight {
    pub fn note_open(&mut self, ino: Ino) {
        if let Some(at) = self.asked.iter().position(|&asked| asked == ino) {
            self.asked.remove(at);
            self.trust = MOST_TRUST.min(self.trust + 2);
        }
    }

    /// Whether it is likely to be opened.
    fn note_question(&mut self, ino: Ino) -> bool {
        self.asked.truncate(MOST_TRUST as usize);
        self.asked.push_front(ino);
        self.trust = (self.trust - 1).max(-MOST_TRUST);
        self.trust >= TRUST_NEEDED
    }
}

impl Vfs {
    /// The read is pinned to the version last seen, so it only fails if the file turns out to have changed.
    pub(super) fn read_beside_question(self: &Arc<Self>, State { tree, sweeps, .. }: &mut State, ino: Ino) {
        let Ok((node, key)) = tree.node(ino).and_then(|node| Ok((node, tree.key(ino)?))) else { return };
        let object = node.object.clone().filter(|object| !node.is_folder() && object.details.tier == Tier::Hot);
        // The kernel still has what was read lately.
        let Some(object) = object.filter(|_| self.reader.speculates() && !sweeps.shuffle.has_seen(ino)) else { return };
        if sweeps.foresight.note_question(ino) {
            self.reader.prefetch_shape(&self.reader.blob(key, object), &sweeps.shuffle.habits.shape());
        }
    }
}
