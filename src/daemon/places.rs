//! Where lakemount keeps its own files: FHS for root, XDG for users, or all in `LAKEMOUNT_HOME`.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};

use crate::table::Tables;

pub const HOME_VARIABLE: &str = "LAKEMOUNT_HOME";
const SOCKET: &str = "control.sock";
/// `sun_path` holds 108 bytes, the last of them a NUL.
const MAX_SOCKET_PATH: usize = 107;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Places {
    pub config: PathBuf,
    /// What must not be lost: secrets, the journal and local volumes.
    pub state: PathBuf,
    pub cache: PathBuf,
    pub logs: PathBuf,
    pub runtime: PathBuf,
}

impl Places {
    pub fn of_this_user() -> Result<Self> {
        let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        Self::choose(nix::unistd::geteuid().is_root(), variable, home)
    }

    fn choose(
        is_root: bool,
        variable: impl Fn(&str) -> Option<PathBuf>,
        home: fn() -> Result<PathBuf>,
    ) -> Result<Self> {
        if let Some(folder) = variable(HOME_VARIABLE) {
            return Ok(Self::all_in(&std::path::absolute(folder)?));
        }
        if is_root {
            return Ok(Self::system());
        }
        let xdg = |name, default| -> Result<PathBuf> {
            let chosen = variable(name).filter(|path| path.is_absolute());
            Ok(chosen.map_or_else(|| home().map(|home| home.join(default)), Ok)?.join("lakemount"))
        };
        let state = xdg("XDG_STATE_HOME", ".local/state")?;
        Ok(Self {
            config: xdg("XDG_CONFIG_HOME", ".config")?,
            cache: xdg("XDG_CACHE_HOME", ".cache")?,
            logs: state.clone(),
            // Not XDG_RUNTIME_DIR: cron does not set it, and logging out removes it under a running daemon.
            runtime: state.clone(),
            state,
        })
    }

    pub fn system() -> Self {
        let under = |folder| Path::new(folder).join("lakemount");
        Self {
            config: under("/etc"),
            state: under("/var/lib"),
            cache: under("/var/cache"),
            logs: under("/var/log"),
            runtime: under("/run"),
        }
    }

    pub fn all_in(home: &Path) -> Self {
        Self {
            config: home.into(),
            state: home.into(),
            cache: home.join("cache"),
            logs: home.into(),
            runtime: home.into(),
        }
    }

    pub fn tables(&self) -> Result<Tables> {
        Tables::read(&self.table(), &self.shared_table())
    }

    pub fn table(&self) -> PathBuf {
        self.config.join("mounts.toml")
    }

    /// The last good copy of a workspace's table.
    pub fn shared_table(&self) -> PathBuf {
        self.state.join("workspace.toml")
    }

    pub fn secrets(&self) -> PathBuf {
        self.state.join("secrets")
    }

    pub fn journal(&self) -> PathBuf {
        self.state.join("journal")
    }

    /// The root of managed volumes while none is set.
    pub fn local_volumes(&self) -> PathBuf {
        self.state.join("volumes")
    }

    pub fn tree_record(&self) -> PathBuf {
        self.state.join("tree.json")
    }

    /// Where mounts sit while a workspace's DBFS root covers the root folder.
    pub fn displaced_mounts(&self) -> io::Result<PathBuf> {
        Ok(self.runtime.canonicalize()?.join("tree"))
    }

    pub fn log(&self) -> PathBuf {
        self.logs.join("lakemount.log")
    }

    pub fn daemon_lock(&self) -> PathBuf {
        self.runtime.join("daemon.lock")
    }

    pub fn socket(&self) -> PathBuf {
        self.runtime.join(SOCKET)
    }

    /// Calls `bind` or `connect` with a path to the socket that is short enough for them.
    pub fn at_socket<T>(&self, call: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
        if self.socket().as_os_str().len() <= MAX_SOCKET_PATH {
            return call(self.socket());
        }
        let folder = File::open(&self.runtime)?;
        call(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into())
    }
}

pub fn home() -> Result<PathBuf> {
    env::home_dir().with_context(|| format!("this user has no home folder; set HOME or {HOME_VARIABLE}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_follow_fhs_for_root_and_xdg_for_users() {
        let places = |is_root, set: &[(&str, &str)]| {
            let variable = |name: &str| set.iter().find(|(set, _)| *set == name).map(|(_, value)| value.into());
            let places = Places::choose(is_root, variable, || Ok("/h".into())).unwrap();
            [places.table(), places.journal(), places.cache.clone(), places.socket()]
                .map(|path| path.display().to_string())
        };
        let xdg = [("XDG_CONFIG_HOME", "/c"), ("XDG_CACHE_HOME", "relative")];
        assert_eq!(
            places(true, &xdg),
            [
                "/etc/lakemount/mounts.toml",
                "/var/lib/lakemount/journal",
                "/var/cache/lakemount",
                "/run/lakemount/control.sock"
            ]
        );
        assert_eq!(
            places(false, &xdg),
            [
                "/c/lakemount/mounts.toml",
                "/h/.local/state/lakemount/journal",
                "/h/.cache/lakemount",
                "/h/.local/state/lakemount/control.sock"
            ]
        );
        assert_eq!(
            places(true, &[(HOME_VARIABLE, "/x")]),
            ["/x/mounts.toml", "/x/journal", "/x/cache", "/x/control.sock"]
        );
    }
}
