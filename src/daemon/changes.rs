//! Carrying out a command that alters the table. It is proved, made live, and only then written down,
//! so that a failure leaves the table and the mounts as they were.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::{join_all, try_join_all};
use nix::unistd::User;
use tokio::task::block_in_place;

use super::Daemon;
use super::mounts::Prepared;
use super::protocol::{Changed, Refreshed};
use super::stash::Stashing;
use super::workspace::Fetched;
use crate::files;
use crate::source::Source;
use crate::store::random_id;
use crate::table::{self, Change, DBFS_ROOT, Edit, Entry, Id, Kind, Plan, Spec, Surroundings, Tables};

const MAX_TRIES: u32 = 60;

/// A change worked out against the tables as they stood at one moment.
struct Draft {
    id: Id,
    /// As it will be written, or as it was if it goes.
    entry: Option<Entry>,
    was: Tables,
    before: Plan,
    tables: Tables,
    after: Plan,
    fetched: Option<Fetched>,
}

impl Draft {
    /// The mount points that it alters, and what is then wanted at each.
    fn touched(&self) -> BTreeMap<String, Option<Spec>> {
        let (before, after) = (&self.before.mounts, &self.after.mounts);
        let own = self.entry.as_ref().and_then(Entry::mount_point).filter(|_| self.id.kind != Kind::Workspace);
        let paths = before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path));
        paths.cloned().chain(own).map(|path| (path.clone(), after.get(&path).cloned())).collect()
    }
}

struct Job<'a> {
    daemon: &'a Arc<Daemon>,
    change: Change,
    around: Surroundings,
    stashing: Stashing<'a>,
    force: bool,
}

impl Daemon {
    pub(super) async fn change(
        self: &Arc<Self>,
        mut change: Change,
        owner: Option<u32>,
        force: bool,
    ) -> Result<Changed> {
        if let Some(name) = change.name_mut() {
            *name = block_in_place(|| self.mounts.tree.translate(name));
        }
        let user = |uid: u32| User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| user.name);
        let around = Surroundings {
            owner: owner.map(user),
            local_volumes: self.places.local_volumes(),
            random: random_id(),
            now: jiff::Timestamp::now().strftime("%FT%T%.3fZ").to_string(),
        };
        let job = Job { daemon: self, change, around, stashing: self.stash.begin(&self.places), force };
        match job.run().await {
            // Once more settles it, as when two hosts race with `--if-not-exists`.
            Err(error) if error.is::<Overtaken>() => job.run().await,
            done => done,
        }
    }
}

impl Job<'_> {
    async fn run(&self) -> Result<Changed> {
        let draft = match self.draft().await {
            Ok(Some(draft)) => draft,
            Ok(None) => return self.already_there().await,
            Err(error) => return self.unmount_stray().await?.ok_or(error),
        };
        let (draft, mut notes) = match draft.id.kind {
            Kind::Workspace => self.change_workspace(draft).await?,
            _ => self.change_mounts(draft).await?,
        };
        let entry = draft.entry.as_ref();
        let path = entry.and_then(Entry::mount_point);
        let mount = path.and_then(|path| self.daemon.mounts.info(&path, &self.daemon.mounts.state(&path)));
        let is_on_this_disk =
            |entry: &Entry| Source::File(self.around.local_volumes.clone()).path_to(&entry.source).is_some();
        if matches!(self.change, Change::Add { .. }) && entry.is_some_and(is_on_this_disk) {
            notes.push("no root is set, so this volume is on local storage; `lakemount volumes set-root URL` places later ones in the cloud".into());
        }
        notes.extend(self.stashing.notes(draft.id.shared));
        notes.extend(mount.iter().flat_map(|mount| mount.notes.clone()));
        let (source, managed) = (entry.map(|entry| entry.source.clone()), entry.is_some_and(|entry| entry.managed));
        Ok(Changed { changed: true, name: draft.id.name, source, shared: draft.id.shared, managed, mount, notes })
    }

    async fn draft(&self) -> Result<Option<Draft>> {
        let Daemon { places, workspace, mounts, .. } = &**self.daemon;
        let mut was = places.tables()?;
        let (mut before, mut fetched) = (was.plan()?, None);
        if !self.change.is_local(&before) {
            fetched = workspace.fetch(mounts, &before).await?;
            was.shared = fetched.as_ref().context("the workspace was left meanwhile")?.text.clone();
            before = was.plan()?;
        }
        let Some(mut edit) = self.change.edit(&before, &self.around)? else { return Ok(None) };
        let id = edit.id().clone();
        let old = before.entries.iter().find(|entry| entry.id == id).cloned();
        old.iter().for_each(|old| self.stashing.may_orphan(old));
        if let Some(entry) = edit.entry_mut() {
            block_in_place(|| self.stashing.move_literals(entry))?;
            if matches!(self.change, Change::Join { .. }) {
                entry.allow_its_own(&before)?;
                was.shared = table::EMPTY.into();
            }
        }
        let (tables, after) = was.edited(&before, &edit)?;
        let entry = if let Edit::Add(entry) | Edit::Replace(entry) = edit { Some(entry) } else { old };
        Ok(Some(Draft { id, entry, was, before, tables, after, fetched }))
    }

    async fn change_mounts(&self, draft: Draft) -> Result<(Draft, Vec<String>)> {
        let (mounts, mut notes) = (&self.daemon.mounts, Vec::new());
        let mut local_folder = None;
        match (&draft.entry, &self.change) {
            (Some(entry), Change::Add { kind: Kind::Location | Kind::VolumeRoot, .. }) => {
                notes = mounts.connect(&draft.after.spec(entry)?).await?.connection.notes;
            }
            (Some(Entry { managed: true, source: Source::File(folder), .. }), Change::Add { .. }) => {
                files::private_folder(folder).with_context(|| format!("cannot make {}", folder.display()))?;
                local_folder = Some(folder.clone());
            }
            _ => {}
        }
        let done = self.make_live_and_commit(draft).await;
        if done.is_err() {
            local_folder.iter().for_each(|folder| drop(std::fs::remove_dir(folder)));
        }
        Ok((done?, notes))
    }

    async fn make_live_and_commit(&self, draft: Draft) -> Result<Draft> {
        let (mounts, touched) = (&self.daemon.mounts, draft.touched());
        let prepared = touched.iter().map(|(path, spec)| mounts.prepare(path, spec.as_ref(), self.force));
        let prepared = try_join_all(prepared).await?;
        let _changing = self.daemon.changing.lock().await;
        let draft = self.redraft(&touched).await?;
        let earlier: Vec<_> = touched.keys().map(|path| mounts.state(path).wanted).collect();
        let converge = |path, spec, prepared| {
            mounts.want(path, spec);
            mounts.converge(path, prepared)
        };
        let steps = touched.iter().zip(prepared).map(|((path, spec), prepared)| converge(path, spec.clone(), prepared));
        let done = match join_all(steps).await.into_iter().collect::<Result<Vec<_>>>() {
            Ok(_) => self.commit(draft).await,
            Err(error) => Err(error),
        };
        if done.is_err() {
            join_all(touched.keys().zip(earlier).map(|(path, spec)| converge(path, spec, Prepared::default()))).await;
        }
        let _ = block_in_place(|| mounts.tree.save());
        done
    }

    /// Joining and leaving can alter every mount, so the table is written first and a refresh follows.
    async fn change_workspace(&self, draft: Draft) -> Result<(Draft, Vec<String>)> {
        let Daemon { workspace, mounts, changing, .. } = &**self.daemon;
        let joining = matches!(self.change, Change::Join { .. });
        if !matches!(self.change, Change::Allow { .. }) {
            mounts.tree.check_coverable()?;
            let paths = self.daemon.in_the_way(&draft.after);
            try_join_all(paths.iter().map(|path| mounts.prepare(path, None, self.force))).await?;
        }
        if joining {
            super::live::check(&mounts.tree, DBFS_ROOT, &draft.after.mounts[DBFS_ROOT])?;
            workspace.create_if_missing(mounts, &draft.after).await?;
        }
        let draft = {
            let _changing = changing.lock().await;
            let draft = self.commit(draft).await?;
            if self.force {
                for path in self.daemon.in_the_way(&draft.after) {
                    mounts.want(&path, None);
                    mounts.converge(&path, Prepared { proved: None, may_go: true }).await?;
                }
            }
            draft
        };
        if draft.after.workspace().is_none() {
            workspace.forget().await;
        }
        let report = self.daemon.apply(Refreshed::default()).await?;
        let skipped = report.skipped.into_iter().map(|skipped| format!("skipped {skipped}"));
        Ok((draft, skipped.chain(report.failed).collect()))
    }

    /// The change against the latest tables, as long as it still means the same for the mounts.
    async fn redraft(&self, touched: &BTreeMap<String, Option<Spec>>) -> Result<Draft> {
        let draft = self.draft().await?.filter(|draft| draft.touched() == *touched);
        draft.ok_or_else(|| Overtaken.into())
    }

    async fn commit(&self, mut draft: Draft) -> Result<Draft> {
        for tries in 1..=MAX_TRIES {
            let saved = match draft.fetched.as_ref().filter(|_| draft.id.shared) {
                Some(fetched) => self.daemon.workspace.replace(fetched, &draft.tables.shared).await?,
                None => {
                    ensure!(
                        !draft.id.shared,
                        "the workspace's table changed meanwhile; run `lakemount refresh-mounts`"
                    );
                    block_in_place(|| draft.tables.save_local(&draft.was.local))?
                }
            };
            if saved {
                return Ok(draft);
            }
            // Hosts that collide must not come back in step.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..20 << tries.min(5)))).await;
            draft = self.redraft(&draft.touched()).await?;
        }
        bail!("the table kept changing under this command, which changed nothing; run it again")
    }

    /// For `--if-not-exists`: the entry may be another host's, or written by hand, and not live yet.
    async fn already_there(&self) -> Result<Changed> {
        let (mounts, changing) = (&self.daemon.mounts, self.daemon.changing.lock().await);
        let plan = self.daemon.plan()?;
        let entry = match &self.change {
            Change::Add { kind, given } => {
                plan.named(*kind, &given.name)?.into_iter().find(|entry| entry.dropped.is_none())
            }
            _ => plan.workspace(),
        };
        let (entry, mut mount) = (entry.ok_or(Overtaken)?, None);
        if let Some(path) = entry.mount_point() {
            mounts.want(&path, plan.mounts.get(&path).cloned());
            drop(changing);
            mounts.converge(&path, Prepared::default()).await?;
            mount = mounts.info(&path, &mounts.state(&path));
        }
        let (name, source) = (entry.id.name.clone(), Some(entry.source.clone()));
        Ok(Changed { name, source, shared: entry.id.shared, managed: entry.managed, mount, ..Changed::default() })
    }

    /// `unmount` also takes down a mount whose entry has been removed by hand or by another host.
    async fn unmount_stray(&self) -> Result<Option<Changed>> {
        let Change::Remove { kind: Kind::Mount, name } = &self.change else { return Ok(None) };
        let (mounts, path) = (&self.daemon.mounts, table::normal_path(name.trim())?);
        if self.daemon.plan()?.mounts.contains_key(&path) || !mounts.states().contains_key(&path) {
            return Ok(None);
        }
        let prepared = mounts.prepare(&path, None, self.force).await?;
        mounts.want(&path, None);
        mounts.converge(&path, prepared).await?;
        Ok(Some(Changed { changed: true, name: path, ..Changed::default() }))
    }
}

#[derive(Debug)]
struct Overtaken;

impl std::fmt::Display for Overtaken {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another command altered the same entry, so this one changed nothing; run it again")
    }
}

impl std::error::Error for Overtaken {}
