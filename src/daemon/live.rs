//! One mount while it is served: its store, its file system and its place in the kernel.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::unistd::{Gid, Group, Uid, User, getegid, geteuid};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::dbfs::DbfsRoot;
use super::kernel::{self, Folder};
use super::tree::Tree;
use crate::fuse;
use crate::secrets::Secrets;
use crate::source::{self, Config, Connection, Http, Source};
use crate::table::{Access, DBFS_ROOT, Spec};
use crate::vfs::{self, Vfs};

/// A store whose credential has been seen to work.
#[derive(Clone)]
pub struct Proved {
    pub connection: Connection,
    config: Config,
    /// Where a config value that the store was made with now points.
    redirects: Arc<Mutex<HashMap<String, String>>>,
}

impl Proved {
    pub async fn connect(http: &Http, secrets: &Secrets, spec: &Spec) -> Result<Self> {
        let redirects = Arc::<Mutex<HashMap<String, String>>>::default();
        let (secrets, current) = (secrets.resolver(), redirects.clone());
        let resolve = move |value: &str| {
            let value = current.lock().get(value).cloned().unwrap_or_else(|| value.into());
            secrets(&value)
        };
        let connection = source::connect(http, &spec.source, &spec.config, Arc::new(resolve)).await?;
        Ok(Self { connection, config: spec.config.clone(), redirects })
    }

    /// The redirects that turn this config into another, if only the secrets that they refer to differ.
    fn redirects_to(&self, config: &Config) -> Option<HashMap<String, String>> {
        let mut redirects = HashMap::new();
        for (name, old) in self.config.iter() {
            let new = config.get(name)?;
            let is_repointed = old.contains("{{") && source::is_secret(name);
            if (old != new && !is_repointed)
                || redirects.insert(old.to_owned(), new.to_owned()).is_some_and(|other| other != new)
            {
                return None;
            }
        }
        (config.iter().count() == self.config.iter().count()).then_some(redirects)
    }
}

pub struct Live {
    pub vfs: Arc<Vfs>,
    pub proved: Proved,
    pub point: PathBuf,
    pub owner: Uid,
    spec: Mutex<Spec>,
    /// What to say about the credential; `None` from its replacement until the new one has been examined.
    pub notes: Mutex<Option<Vec<String>>>,
    mounted: Mutex<Option<fuse::Mounted>>,
}

impl Live {
    /// The mount point must be reserved.
    pub async fn mount(
        shared: &Arc<vfs::Shared>,
        tree: &Tree,
        path: &str,
        spec: &Spec,
        proved: Proved,
    ) -> Result<Self> {
        let (point, (owner, gid)) = (tree.local(path), owner_and_group(spec)?);
        let mut store = proved.connection.store.clone();
        if path == DBFS_ROOT {
            store = Arc::new(DbfsRoot::new(store, tree));
        }
        let options = vfs::Options {
            name: path.into(),
            read_only: spec.options.read_only || proved.connection.read_only,
            write_back: spec.options.write_back,
            freshness: spec.options.freshness,
            uid: owner.as_raw(),
            gid: gid.as_raw(),
            access: (&spec.options.access).into(),
        };
        let (shared, at, label) = (shared.clone(), point.clone(), spec.source.to_string());
        let vfs = spawn_blocking(move || Vfs::open(&shared, store, options)).await??;
        let served = vfs.clone();
        let mounted = spawn_blocking(move || {
            // fusermount wants a mount point that its user can write to.
            let bare = (!geteuid().is_root()).then(|| Folder::open(&at)).transpose()?;
            bare.iter().for_each(Folder::unseal);
            let mounted = fuse::mount(served, &at, &label);
            let _ = bare.map(|bare| bare.seal());
            mounted
        });
        match mounted.await? {
            Ok(mounted) => {
                let (spec, notes) = (spec.clone().into(), Some(proved.connection.notes.clone()).into());
                Ok(Self { vfs, proved, point, owner, spec, notes, mounted: Some(mounted).into() })
            }
            Err(error) => {
                vfs.close().await;
                let advice = match error.to_string() {
                    text if text.contains("allow_other") => {
                        "for --access, root must add user_allow_other to /etc/fuse.conf"
                    }
                    _ => "it takes the fuse3 package and, in a container, `--cap-add SYS_ADMIN`",
                };
                bail!("the kernel would not mount {} ({}); {advice}", point.display(), error.to_string().trim())
            }
        }
    }

    pub fn spec(&self) -> Spec {
        self.spec.lock().clone()
    }

    /// False once someone else has unmounted it.
    pub fn is_alive(&self) -> bool {
        self.mounted.lock().as_ref().is_some_and(fuse::Mounted::is_alive)
    }

    /// Whether it can come to match `spec` with its files open. The kernel was told once whether it is read-only.
    pub fn can_become(&self, spec: &Spec, examined: Option<&Proved>) -> bool {
        let same_rights = |new: &Proved| new.connection.read_only == self.proved.connection.read_only;
        Spec { config: spec.config.clone(), ..self.spec() } == *spec
            && (spec.options.read_only || examined.is_none_or(same_rights))
            && self.proved.redirects_to(&spec.config).is_some()
    }

    /// Reads the secrets that `spec` refers to, and says whether anything changed. After an error nothing has.
    pub async fn take_credential(&self, spec: &Spec) -> Result<bool> {
        let redirects = self.proved.redirects_to(&spec.config).context("this change needs a new mount")?;
        let old = std::mem::replace(&mut *self.proved.redirects.lock(), redirects);
        match self.proved.connection.reload().await {
            Ok(rotated) => {
                self.notes.lock().take_if(|_| rotated);
                Ok(std::mem::replace(&mut *self.spec.lock(), spec.clone()) != *spec || rotated)
            }
            Err(error) => {
                *self.proved.redirects.lock() = old;
                Err(error.into())
            }
        }
    }

    pub async fn check_idle(&self, path: &str) -> Result<()> {
        let (point, has_handles) = (self.point.clone(), self.vfs.has_handles());
        let holders = spawn_blocking(move || kernel::holders(&point, has_handles)).await?;
        if !holders.is_empty() {
            bail!("{path} is busy: it is held by {}; let those end, or use --force", holders.join(", "));
        }
        // The kernel reports the last close a moment after `close` has returned.
        for _ in 0..100 {
            if self.vfs.status().open_files == 0 || !self.is_alive() {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        bail!("{path} is busy: a process of another user or container has files open; let it end, or use --force")
    }

    pub async fn drain(&self, path: &str) -> Result<()> {
        self.vfs.sync().await.with_context(|| format!("{path} has changes that are not stored"))
    }

    /// Takes it out of the tree at once, busy or not.
    pub async fn detach(&self) -> Result<()> {
        let Some(mounted) = self.mounted.lock().take() else { return Ok(()) };
        let was_alive = mounted.is_alive();
        match spawn_blocking(|| mounted.unmount()).await? {
            Err(error) if was_alive => Err(error).with_context(|| format!("cannot unmount {}", self.point.display())),
            _ => Ok(()),
        }
    }
}

/// All that can be refused without asking the service.
pub fn check(tree: &Tree, path: &str, spec: &Spec) -> Result<()> {
    kernel::check_fuse()?;
    owner_and_group(spec)?;
    if let Source::File(folder) = &spec.source {
        let (folder, point) = (folder.canonicalize().unwrap_or_else(|_| folder.clone()), tree.local(path));
        if point.starts_with(&folder) || folder.starts_with(&point) {
            bail!("{} would be mounted inside itself, at {}; choose another folder", spec.source, point.display());
        }
    }
    Ok(())
}

fn owner_and_group(spec: &Spec) -> Result<(Uid, Gid)> {
    let (uid, gid) = match spec.owner.as_deref().map(|name| (name, name.parse::<u32>())) {
        None => (geteuid(), getegid()),
        Some((_, Ok(uid))) => (uid.into(), User::from_uid(uid.into())?.map_or(uid.into(), |user| user.gid)),
        Some((name, _)) => {
            let user =
                User::from_name(name)?.with_context(|| format!("the owner {name} is not a user on this machine"))?;
            (user.uid, user.gid)
        }
    };
    let Access::Group(name) = &spec.options.access else { return Ok((uid, gid)) };
    let group = Group::from_name(name)?.map(|group| group.gid).or(name.parse().ok().map(Gid::from_raw));
    Ok((uid, group.with_context(|| format!("there is no group {name} on this machine; `getent group` lists them"))?))
}

impl From<&Access> for vfs::Access {
    fn from(access: &Access) -> Self {
        match access {
            Access::Owner => Self::Owner,
            Access::Group(_) => Self::Group,
            Access::Everyone => Self::Everyone,
        }
    }
}
