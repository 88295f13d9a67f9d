//! From a name to the side that holds it.
//!
//! A URL is always its store. A mount is reached through the kernel, which applies `--access` and the modes.
//! Only someone who can read the mount's secrets anyway goes straight to its store, for the sake of speed.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;

use super::name::{Name, Top, split};
use super::stores::Stores;
use crate::cli::Context;
use crate::daemon::bypass::{Layout, Touched};
use crate::daemon::client::Client;
use crate::daemon::kernel;
use crate::daemon::protocol::{MountInfo, Request, State};
use crate::error::ErrorKind;
use crate::source::{Config, Source};
use crate::table::{Entry, Id, Kind};
use crate::transfer::{Blobs, Disk, Place, Side};
use crate::vfs::Access;

/// How to reach a name.
#[derive(Clone, Copy)]
pub struct Way {
    /// Past the mount, where the user may.
    pub is_direct: bool,
    /// A symlink stands for what it leads to.
    pub follows: bool,
}

pub struct Spot {
    pub name: Name,
    pub place: Place,
    /// Its path in the kernel's tree, with no symlink on the way.
    pub local: Option<PathBuf>,
    /// The mount that it is reached through.
    through: Option<String>,
    is_read_only: bool,
    /// It lies under `/mnt` or `/Volumes`, and yet in no mount.
    pub is_unmounted: bool,
}

/// The settings for the URLs of one call.
#[derive(Default)]
pub struct Settings {
    pub given: Config,
    /// A Spark session's, which are for any number of accounts and for Hadoop itself.
    pub ambient: Config,
}

/// What one call knows of the tree.
pub struct Locator<'a> {
    context: &'a Context,
    stores: &'a Stores,
    settings: Settings,
    /// `None` with no daemon.
    layout: Option<Layout>,
    /// By mount point, or `None` where the kernel is the only way.
    direct: Mutex<HashMap<String, Option<Config>>>,
    disks: [Arc<Disk>; 2],
    touched: Mutex<Vec<Touched>>,
}

async fn ask<T: DeserializeOwned + Send + 'static>(mut daemon: Client, request: Request) -> Result<T> {
    spawn_blocking(move || daemon.call(request)).await?
}

impl<'a> Locator<'a> {
    /// A path in the tree starts the daemon if none runs.
    pub async fn new(context: &'a Context, stores: &'a Stores, settings: Settings, names: &[Name]) -> Result<Self> {
        let needs_tree = names.iter().any(|name| matches!(name.top, Top::Dbfs));
        let mut layout: Option<Layout> = match context.any_daemon()? {
            Some(daemon) => Some(ask(daemon, Request::Layout).await?),
            None if needs_tree => Some(ask(context.started_daemon()?, Request::Layout).await?),
            None => None,
        };
        let is_awaited = |(_, mount): &(PathBuf, MountInfo)| {
            let holds = |name: &Name| Path::new("/").join(&name.path).starts_with(&mount.mount_point);
            mount.state == State::Starting && names.iter().any(|name| matches!(name.top, Top::Dbfs) && holds(name))
        };
        if layout.as_ref().is_some_and(|layout| layout.mounts.iter().any(is_awaited)) {
            ask::<Vec<MountInfo>>(context.daemon()?, Request::Wait { path: None }).await?;
            layout = Some(ask(context.daemon()?, Request::Layout).await?);
        }
        let (direct, touched, disks) = (Mutex::default(), Mutex::default(), [false, true].map(Disk::new).map(Arc::new));
        Ok(Locator { context, stores, settings, layout, direct, disks, touched })
    }

    fn mounts(&self) -> impl Iterator<Item = &(PathBuf, MountInfo)> {
        self.layout.iter().flat_map(|layout| &layout.mounts)
    }

    pub async fn locate(&self, name: &Name, way: Way) -> Result<Spot> {
        let top = match &name.top {
            Top::Url(top, carried) => {
                return self.locate_url(name, top, carried).await.with_context(|| name.to_string());
            }
            Top::Dbfs => &self.layout.as_ref().context("the daemon is not running")?.root,
            Top::Local { .. } => Path::new("/"),
        };
        let given = top.join(&name.path);
        let local = spawn_blocking(move || without_links(&given, way.follows)).await?;
        let local = local.map_err(crate::error::Error::from).with_context(|| name.to_string())?;
        let key = local.to_str().with_context(|| format!("{name} leads to a path that is not UTF-8"))?[1..].to_owned();
        let holder = self.mounts().filter(|(point, _)| local.starts_with(point)).max_by_key(|(point, _)| point);
        let side = self.disks[usize::from(holder.is_some())].clone();
        let mut place = Place { side, key, shown: name.to_string(), address: Source::File(local.clone()) };
        let mut through = None;
        if let Some((point, mount)) = holder {
            check_mounted(mount)?;
            place.address = mount.source.join(&local.strip_prefix(point)?.to_string_lossy());
            match if way.is_direct { self.past_the_mount(mount, &place.address).await } else { None } {
                Some((side, key)) => (place.side, place.key) = (side, key),
                None => through = Some(mount.mount_point.clone()),
            }
        }
        // The real /mnt may hold other things, which a local path is free to name.
        let is_unmounted = self.layout.as_ref().is_some_and(|layout| {
            let is_the_trees = matches!(name.top, Top::Dbfs) || local.starts_with(&layout.root);
            holder.is_none() && is_the_trees && layout.branches.iter().any(|branch| local.starts_with(branch))
        });
        let is_read_only = holder.is_some_and(|(_, mount)| mount.read_only);
        Ok(Spot { name: name.clone(), place, local: Some(local), through, is_read_only, is_unmounted })
    }

    /// Whatever stands in the way of this, the mount itself can still be used.
    async fn past_the_mount(&self, mount: &MountInfo, address: &Source) -> Option<(Arc<dyn Side>, String)> {
        let point = &mount.mount_point;
        let known = self.direct.lock().get(point).cloned();
        let config = match known {
            _ if matches!(mount.source, Source::File(_)) => None,
            Some(config) => config,
            None => ask(self.context.daemon().ok()?, Request::Bypass { mount_point: point.clone() }).await.ok(),
        };
        let opened = match &config {
            Some(config) => self.stores.holding(address, config, std::slice::from_ref(&mount.source)).await.ok(),
            None => None,
        };
        self.direct.lock().insert(point.clone(), config.filter(|_| opened.is_some()));
        let access = Access::from(&mount.access.parse::<crate::table::Access>().ok()?);
        opened.map(|(connection, key)| (Arc::new(Blobs { store: connection.store, access }) as _, key))
    }

    async fn locate_url(&self, name: &Name, top: &Source, carried: &Config) -> Result<Spot> {
        let address = top.join(&name.path);
        let applies = |entry: &(&str, &str)| Config::from_iter([*entry]).check(&address).is_ok();
        let mut config: Config = self.settings.ambient.iter().filter(applies).collect();
        if carried.has_credential() {
            config.remove_credential();
        }
        config.merge(self.settings.given.clone());
        config.merge(carried.clone());
        // It takes a location's credential on the same terms as a mount would.
        let plan = if config.has_credential() { Default::default() } else { self.context.plan()? };
        let id = Id { kind: Kind::Mount, name: String::new(), shared: false, index: 0, line: 0 };
        let (source, allow) = (address.clone(), Vec::new());
        let entry = Entry { id, source, config, owner: None, managed: false, dropped: None, allow };
        let spec = plan.spec(&entry)?;
        let narrower = match plan.location_of(&entry) {
            Some(location) => vec![location.source.clone()],
            None => vec![top.join(name.path.rsplit_once('/').unwrap_or_default().0), address.clone()],
        };
        let (connection, key) = self.stores.holding(&address, &spec.config, &narrower).await?;
        let is_read_only = spec.options.read_only || connection.read_only;
        let place = Place {
            side: Arc::new(Blobs { store: connection.store, access: Access::Owner }),
            key,
            shown: name.to_string(),
            address,
        };
        Ok(Spot { name: name.clone(), place, local: None, through: None, is_read_only, is_unmounted: false })
    }

    /// A mount that is down would pass for an empty folder.
    pub fn check_mounted_beneath(&self, spot: &Spot) -> Result<()> {
        let is_beneath = |point: &Path| spot.local.as_ref().is_some_and(|local| point.starts_with(local));
        let is_walked = spot.place.side.store().is_none();
        self.mounts()
            .filter(|(point, _)| is_walked && is_beneath(point))
            .try_for_each(|(_, mount)| check_mounted(mount))
    }

    /// Refuses to take away folders, given by their paths beneath `spot`, that are or hold a mount or its source.
    pub fn check_no_mounts<'p>(&self, spot: &Spot, paths: impl Iterator<Item = &'p str>) -> Result<()> {
        let paths: Vec<&str> = paths.collect();
        if paths.is_empty() {
            return Ok(());
        }
        let mut points: Vec<PathBuf> = kernel::mounts()?.into_iter().map(|mount| mount.path).collect();
        points.extend(self.layout.iter().flat_map(|layout| layout.branches.clone()));
        points.extend(self.mounts().map(|(point, _)| point.clone()));
        for path in paths {
            let (shown, address) = (spot.place.show(path), spot.place.address.join(path));
            let local = spot.local.as_ref().map(|local| local.join(path));
            ensure!(
                !points.iter().any(|point| local.as_ref().is_some_and(|local| point.starts_with(local))),
                "{shown} is at or above a mount or volume, so it is not removed or moved; name what is inside the \
                 mount, or take the mount away with `lakemount unmount`"
            );
            if let Some((_, mount)) = self.mounts().find(|(_, mount)| address.path_to(&mount.source).is_some()) {
                bail!(
                    "{shown} holds the source of {}, so it is not removed or moved; unmount that first",
                    mount.mount_point
                );
            }
        }
        Ok(())
    }

    /// Call before changing anything at or beneath `spot`.
    pub fn touch(&self, spot: &Spot) -> Result<()> {
        if spot.is_read_only {
            let problem = format!("{} is read-only, by its mount's options or by its credential", spot.name);
            return Err(ErrorKind::ReadOnly.because(problem).into());
        }
        let (top, path) = split(&spot.place.address);
        self.touched.lock().push(Touched { top, path, through: spot.through.clone() });
        Ok(())
    }

    /// Has this host's mounts show what was touched at once. Failing that, they do within their freshness.
    pub async fn finish(&self) {
        let touched = std::mem::take(&mut *self.touched.lock());
        if let (false, Ok(Some(daemon))) = (touched.is_empty(), self.context.any_daemon()) {
            let _ = ask::<()>(daemon, Request::Forget { touched }).await;
        }
    }
}

fn check_mounted(mount: &MountInfo) -> Result<()> {
    let reason = mount.error.as_deref().unwrap_or("`lakemount mounts` says why");
    ensure!(mount.state == State::Mounted, "{} is down: {reason}", mount.mount_point);
    Ok(())
}

/// Like `canonicalize`, for a path whose end need not exist.
fn without_links(path: &Path, follows: bool) -> io::Result<PathBuf> {
    let Some((folder, name)) = path.parent().zip(path.file_name()) else { return path.canonicalize() };
    match follows.then(|| path.canonicalize()) {
        Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
        Some(Ok(real)) => Ok(real),
        _ => Ok(without_links(folder, true)?.join(name)),
    }
}
