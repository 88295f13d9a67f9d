//! `daemon`, `start`, `stop` and `wait`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use clap::Subcommand;
use serde_json::json;

use super::output::{complain, counted};
use super::{Context, arguments};
use crate::daemon::client::{Client, sudo_user};
use crate::daemon::protocol::{Hello, MountInfo, Request, State};
use crate::daemon::{self, Start};

#[derive(Subcommand)]
pub enum Command {
    /// Run the daemon in the foreground
    Daemon {
        /// Mount under DIR/mnt and DIR/Volumes; it is remembered, and / means the real ones
        #[arg(long, value_name = "DIR")]
        root: Option<PathBuf>,
        #[arg(long, hide = true)]
        background: bool,
    },
    /// Start the daemon in the background, and wait until it has tried every mount
    Start {
        /// Mount under DIR/mnt and DIR/Volumes; it is remembered, and / means the real ones
        #[arg(long, value_name = "DIR")]
        root: Option<PathBuf>,
    },
    /// Store what is unsent, unmount everything and end the daemon
    Stop,
    /// Wait until the daemon is up and has tried every mount, or until PATH is served
    Wait {
        path: Option<String>,
        /// Give up after this long
        #[arg(long, value_name = "SECONDS", default_value_t = 60)]
        timeout: u32,
    },
}

impl Command {
    pub(super) fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Daemon { root, background } => {
                daemon::run(context.places.clone(), Start { root, background, for_user: sudo_user() })
            }
            Self::Start { root } => start(context, root),
            Self::Stop => stop(context),
            Self::Wait { path, timeout } => {
                let path = path.as_deref().map(arguments::absolute).transpose()?;
                let mounts = wait(context, path.clone(), Duration::from_secs(timeout.into()))?;
                if path.is_none() {
                    warn_of_failures(&mounts);
                }
                context.out.show(&mounts, Vec::new)
            }
        }
    }
}

fn start(context: &Context, root: Option<PathBuf>) -> Result<()> {
    let hello: Hello = Client::connect_or_start(&context.places, root.as_deref())?.call(Request::Hello)?;
    if let Some(root) = root {
        let root = if root.parent().is_none() { "/dbfs".into() } else { root };
        ensure!(
            root.canonicalize().is_ok_and(|root| root == hello.root),
            "the daemon is already running with the root {}; run `lakemount stop` first",
            hello.root.display()
        );
    }
    let mounts: Vec<MountInfo> = context.daemon()?.call(Request::Wait { path: None })?;
    warn_of_failures(&mounts);
    let up = counted(mounts.iter().filter(|mount| mount.state == State::Mounted).count() as u64, "mount");
    let line =
        format!("The daemon is running (pid {}) with {up}. The DBFS root is {}.", hello.pid, hello.root.display());
    context.out.show(&json!({"daemon": hello, "mounts": mounts}), || vec![line])
}

fn stop(context: &Context) -> Result<()> {
    let Some(mut client) = context.any_daemon()? else {
        return context.out.show(&json!({"stopped": false}), || vec!["The daemon is not running.".into()]);
    };
    let unsent: Vec<String> = client.call(Request::Stop)?;
    client.wait_for_close();
    ensure!(unsent.is_empty(), "stopped, but {}; the journal keeps them for the next start", unsent.join("; "));
    context.out.show(&json!({"stopped": true}), || vec!["Stopped.".into()])
}

fn wait(context: &Context, path: Option<String>, timeout: Duration) -> Result<Vec<MountInfo>> {
    let deadline = Instant::now() + timeout;
    loop {
        if let Some(client) = context.any_daemon()? {
            let mut client = client
                .with_timeout(deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(200)))?;
            match client.call(Request::Wait { path: path.clone() }) {
                // That was a daemon on its way out, or the time is up.
                Err(error) if error.is::<std::io::Error>() => {}
                answer => return answer,
            }
        }
        if Instant::now() >= deadline {
            let seconds = timeout.as_secs();
            context.daemon().with_context(|| format!("gave up after {seconds} s"))?;
            let what = path.map_or("some mounts are still starting".into(), |path| format!("{path} is not served"));
            bail!("gave up after {seconds} s: {what}; `lakemount mounts` says why");
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn warn_of_failures<'a>(mounts: impl IntoIterator<Item = &'a MountInfo>) {
    for mount in mounts {
        mount.error.iter().for_each(|error| complain("warning", &format!("{}: {error}", mount.mount_point)));
    }
}
