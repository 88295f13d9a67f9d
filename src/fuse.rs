//! The kernel's side of a mount. The only code that names `fuser`.

mod adapter;
mod convert;
mod dispatch;
mod errno;
mod processes;
mod spin;

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use fuser::{Config, INodeNo, MountOption, Session, SessionACL, SessionUnmounter};

use crate::vfs::{Access, Invalidation, Vfs};

/// Dropping it leaves the mount in place.
pub struct Mounted {
    unmounter: SessionUnmounter,
    session: JoinHandle<()>,
}

/// Blocks, and needs a tokio runtime to be current.
pub fn mount(vfs: Arc<Vfs>, point: &Path, source_label: &str) -> io::Result<Mounted> {
    let mut config = Config::default();
    config.mount_options = vec![
        MountOption::FSName(source_label.to_owned()),
        MountOption::Subtype("lakemount".to_owned()),
        MountOption::DefaultPermissions,
        MountOption::NoSuid,
        MountOption::NoDev,
        MountOption::NoAtime,
        if vfs.options.read_only { MountOption::RO } else { MountOption::RW },
    ];
    // The kernel checks the root's owner and mode. Without `allow_other` it admits the daemon's user alone.
    let is_private = vfs.options.access == Access::Owner && vfs.options.uid == nix::unistd::geteuid().as_raw();
    config.acl = if is_private { SessionACL::Owner } else { SessionACL::All };

    let (mount_id, spinner) = (Arc::new(OnceLock::new()), Arc::new(spin::Spinner::default()));
    let adapter =
        adapter::Adapter::new(vfs.clone(), tokio::runtime::Handle::current(), mount_id.clone(), spinner.clone());
    let mut session = Session::new(adapter, point, &config)?;
    drop(spinner.requests.set(session.as_fd().try_clone_to_owned()?));
    let (notifier, unmounter) = (session.notifier(), session.unmount_callable());
    vfs.on_invalidation(move |stale| {
        // It fails when the kernel has dropped that already.
        let _ = match stale {
            Invalidation::Name(parent, name) => notifier.inval_entry(INodeNo(parent), name.as_ref()),
            // Dropping a folder's name would break `getcwd` beneath it. Before Linux 6.2 there is no other way.
            Invalidation::FolderName(parent, name) => notifier
                .expire_entry(INodeNo(parent), name.as_ref())
                .or_else(|_| notifier.inval_entry(INodeNo(parent), name.as_ref())),
            Invalidation::Attributes(ino) => notifier.inval_inode(INodeNo(ino), -1, 0),
            Invalidation::Pages(ino, Range { start, end }) => {
                notifier.inval_inode(INodeNo(ino), start as i64, (end - start) as i64)
            }
        };
    });
    let serve = move || session.run().unwrap_or_else(|error| tracing::error!(%error, "a mount has stopped serving"));
    let session = thread::Builder::new().name("fuse".into()).spawn(serve)?;
    match processes::MountId::at(point) {
        Ok(found) => drop(mount_id.set(found)),
        Err(error) => tracing::warn!(%error, "every close will commit, as the last one cannot be told from others"),
    }
    Ok(Mounted { unmounter, session })
}

impl Mounted {
    /// Detaches the mount. Files that are still open keep being served.
    pub fn unmount(mut self) -> io::Result<()> {
        self.unmounter.unmount()
    }

    pub fn is_alive(&self) -> bool {
        !self.session.is_finished()
    }
}
