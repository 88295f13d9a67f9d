//! What `status` and the metrics say of each mount. Asking sends no request.

use super::Daemon;
use super::protocol::{Health, IdleJournal, MountInfo, MountStatus, State, Status};
use super::server::Peer;
use crate::host::digest;
use crate::store::Contact;

impl Daemon {
    pub(super) fn status(&self, peer: Peer) -> Status {
        let (mounts, metrics) = (self.mount_statuses(peer), self.metrics.get().cloned());
        Status { daemon: self.hello(), mounts, idle_journals: self.idle_journals(peer), metrics }
    }

    pub(super) fn mount_statuses(&self, peer: Peer) -> Vec<MountStatus> {
        self.mounts.infos(peer).into_iter().map(|info| self.mount_status(info, peer)).collect()
    }

    /// Anyone may learn a mount's health, and only its owner the rest.
    pub(super) fn mount_status(&self, info: MountInfo, peer: Peer) -> MountStatus {
        let live = self.mounts.state(&info.mount_point).served().cloned();
        let condition = live.as_ref().map(|live| live.proved.connection.store.condition()).unwrap_or_default();
        let work = live.as_ref().map(|live| live.vfs.status());
        let has_expired = condition.credential_expires.is_some_and(|end| end <= jiff::Timestamp::now().as_second());
        let health = match (info.state, condition.contact) {
            (State::Starting, _) => Health::Starting,
            (State::Failed | State::Stopped, _) => Health::Down,
            _ if has_expired => Health::Expired,
            (_, Contact::Refused) => Health::Refused,
            (_, Contact::Unreachable) => Health::Unreachable,
            _ if work.as_ref().is_some_and(|work| work.parked > 0) => Health::Parked,
            _ => Health::Ok,
        };
        match live.filter(|live| peer.owns(live)) {
            Some(live) => MountStatus { info, health, condition, work, requests: live.proved.connection.requests() },
            None => {
                MountStatus { info, health, condition: Default::default(), work: None, requests: Default::default() }
            }
        }
    }

    pub(super) fn idle_journals(&self, peer: Peer) -> Vec<IdleJournal> {
        let journals = if peer.is_admin() { self.mounts.shared.idle_journals() } else { Vec::new() };
        let describe = |idle: crate::write::IdleJournal| IdleJournal {
            id: format!("{}{:08x}", IdleJournal::ID_PREFIX, digest(&[&idle.mount, "\0", &idle.source]) >> 96),
            mount_point: idle.mount,
            source: idle.source,
            entries: idle.entries,
        };
        journals.into_iter().map(describe).collect()
    }
}

impl IdleJournal {
    /// Tells its id from a parked change's.
    pub const ID_PREFIX: &str = "journal-";
}

impl std::fmt::Display for IdleJournal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { id, mount_point, source, entries } = self;
        write!(f, "{entries} unsent changes wait for {source} to be mounted at {mount_point} again")?;
        write!(f, " (`lakemount recover discard {id}` drops them for good)")
    }
}
