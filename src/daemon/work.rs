//! Requests about live mounts and the work in them: `wait`, `sync`, `recover` and `cache`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use tokio::task::block_in_place;
use tokio::time::sleep;

use super::Daemon;
use super::live::Live;
use super::protocol::{IdleJournal, MountInfo, ParkedWork, Progress, Recovered, Recovery, Reply};
use super::server::{Caller, Peer};
use super::tree::BRANCHES;
use crate::table::{self, DBFS_ROOT, is_within};
use crate::vfs;

const PROGRESS_EVERY: Duration = Duration::from_millis(100);

impl Peer {
    /// Unsent work and the cache reveal names and content, whatever their modes.
    pub(super) fn owns(self, live: &Live) -> bool {
        self.is_admin() || self.uid == live.owner
    }
}

impl Daemon {
    pub(super) fn tree_path(&self, text: &str) -> Result<String> {
        table::normal_path(&block_in_place(|| self.mounts.tree.translate(text)))
    }

    /// The live mounts that hold `path` or lie below it, each with the key of `path` in it.
    fn serving(&self, path: &str) -> Vec<(String, Arc<Live>, String)> {
        let serves = |(point, state): (String, super::mounts::SlotState)| {
            let key = key_in(&point, path).or(is_within(&point, path).then_some(""))?.to_owned();
            Some((point, state.served()?.clone(), key))
        };
        self.mounts.states().into_iter().filter_map(serves).collect()
    }

    fn owned(&self, peer: Peer) -> Vec<(String, Arc<Live>)> {
        let owned = self.serving(DBFS_ROOT).into_iter().filter(|(_, live, _)| peer.owns(live));
        owned.map(|(point, live, _)| (point, live)).collect()
    }

    /// At least one, and all of them the peer's.
    fn find(&self, text: &str, peer: Peer) -> Result<Vec<(String, Arc<Live>, String)>> {
        let found = self.serving(&self.tree_path(text)?);
        ensure!(!found.is_empty(), "{text} is in no live mount; `lakemount mounts` shows them");
        ensure!(
            found.iter().all(|(_, live, _)| peer.owns(live)),
            "permission denied: only a mount's owner and root may do this"
        );
        Ok(found)
    }

    pub(super) async fn wait(&self, path: Option<String>, peer: Peer) -> Result<Vec<MountInfo>> {
        match path.map(|path| self.tree_path(&path)).transpose()? {
            None => drop(self.ready.wait().await),
            Some(path) => {
                let is_local = || key_in(DBFS_ROOT, &path).is_some() && !self.mounts.tree.is_covered();
                while !is_local() && !self.serving(&path).iter().any(|(point, ..)| key_in(point, &path).is_some()) {
                    sleep(Duration::from_millis(5)).await;
                }
            }
        }
        Ok(self.mounts.infos(peer))
    }

    pub(super) async fn sync(&self, path: Option<String>, peer: Peer) -> Result<Vec<String>> {
        let place = self.tree_path(path.as_deref().unwrap_or(DBFS_ROOT))?;
        let find_stranded = || {
            let mut journals = self.idle_journals(peer);
            journals.retain(|idle| is_within(&idle.mount_point, &place) || is_within(&place, &idle.mount_point));
            journals
        };
        let mut stranded = find_stranded();
        // A mount that is still coming up has a journal to replay.
        if !stranded.is_empty() {
            self.ready.wait().await;
            stranded = find_stranded();
        }
        let mounts = match path {
            Some(path) if stranded.is_empty() => {
                self.find(&path, peer)?.into_iter().map(|(point, live, _)| (point, live)).collect()
            }
            Some(_) => self.serving(&place).into_iter().map(|(point, live, _)| (point, live)).collect(),
            None => self.owned(peer),
        };
        let outcomes = join_all(mounts.iter().map(|(point, live)| live.drain(point))).await;
        let failures = outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}"));
        let failures: Vec<String> = failures.chain(stranded.iter().map(ToString::to_string)).collect();
        ensure!(failures.is_empty(), "{}", failures.join("; "));
        Ok(mounts.into_iter().map(|(point, _)| point).collect())
    }

    pub(super) fn parked(&self, peer: Peer) -> Vec<ParkedWork> {
        let of_mount = |(point, live): (String, Arc<Live>)| {
            live.vfs.parked().into_iter().map(move |work| ParkedWork { mount_point: point.clone(), work })
        };
        self.owned(peer).into_iter().flat_map(of_mount).collect()
    }

    pub(super) async fn recover(
        &self,
        id: &str,
        mount: Option<String>,
        action: Recovery,
        caller: &mut Caller,
    ) -> Result<Recovered> {
        let mount = mount.map(|mount| self.tree_path(&mount)).transpose()?;
        let mut found = self.parked(caller.peer);
        found.retain(|parked| parked.work.id == id && mount.as_ref().is_none_or(|mount| *mount == parked.mount_point));
        let parked =
            found.pop().with_context(|| format!("nothing is parked as {id}; `lakemount recover` lists what is"))?;
        if let Some(other) = found.first() {
            bail!("both {} and {} have parked work {id}; choose with --mount", other.mount_point, parked.mount_point);
        }
        let live = self.mounts.state(&parked.mount_point).live.context("it was unmounted meanwhile")?;
        let missing_bytes = match action {
            Recovery::Save => live.vfs.save_parked(id, caller.receive_file().await?).await?,
            Recovery::Retry { overwrite } => live.vfs.retry_parked(id, overwrite).await.map(|()| 0)?,
            Recovery::Discard => live.vfs.discard_parked(id).map(|()| 0)?,
        };
        Ok(Recovered { parked, missing_bytes })
    }

    pub(super) fn discard_journal(&self, id: &str, peer: Peer) -> Result<IdleJournal> {
        let found = self.idle_journals(peer).into_iter().find(|journal| journal.id == id);
        let journal =
            found.with_context(|| format!("no idle journal has the id {id}; `lakemount status` lists them"))?;
        let (point, state) = (&journal.mount_point, self.mounts.state(&journal.mount_point));
        ensure!(
            state.wanted.is_none() || state.live.is_some(),
            "{point} is down but still in the table, and may yet send this work; mend it, or first `unmount --force` it"
        );
        block_in_place(|| self.mounts.shared.discard_journal(point, &journal.source))?;
        tracing::warn!(mount = point, source = journal.source, changes = journal.entries, "discarded a journal");
        Ok(journal)
    }

    /// It ends when the caller goes away, since the next report cannot be sent.
    pub(super) async fn warm(&self, path: &str, caller: &mut Caller) -> Result<Progress> {
        let found = self.find(path, caller.peer)?;
        let counters: Vec<Arc<vfs::Progress>> = found.iter().map(|_| Arc::default()).collect();
        let sum = |field: fn(&vfs::Progress) -> u64| counters.iter().map(|counter| field(counter)).sum();
        let progress = || Progress {
            files_total: sum(|counter| counter.files_total.load(Relaxed)),
            files_done: sum(|counter| counter.files_done.load(Relaxed)),
            bytes_total: sum(|counter| counter.bytes_total.load(Relaxed)),
            bytes_done: sum(|counter| counter.bytes_done.load(Relaxed)),
        };
        let mut warming = std::pin::pin!(async {
            for ((point, live, key), counter) in found.iter().zip(&counters) {
                live.vfs.warm(key, counter.clone()).await.with_context(|| format!("cannot warm {point}/{key}"))?;
            }
            anyhow::Ok(())
        });
        loop {
            tokio::select! {
                done = &mut warming => return done.map(|()| progress()),
                () = sleep(PROGRESS_EVERY) => caller.send(&Reply::<()>::Progress(progress())).await?,
            }
        }
    }

    pub(super) async fn evict(&self, path: &str, peer: Peer) -> Result<u64> {
        let mut freed = 0;
        for (_, live, key) in self.find(path, peer)? {
            freed += live.vfs.evict(&key).await?;
        }
        Ok(freed)
    }
}

/// The path below a mount point. The DBFS root holds all but `mnt` and `Volumes`.
pub(super) fn key_in<'a>(point: &str, path: &'a str) -> Option<&'a str> {
    let is_elsewhere = point == DBFS_ROOT && BRANCHES.iter().any(|name| is_within(&path[1..], name));
    (is_within(path, point) && !is_elsewhere).then(|| path[point.len()..].trim_start_matches('/'))
}
