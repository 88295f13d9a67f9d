//! The daemon: its life from the lock to the last unmount, and the state that its parts share.
//!
//! Locks, in order: `Daemon::changing`, the workspace's table, a slot's `turn`, then the short ones.
//! Credentials are proved and unsent work is awaited before `changing` is taken, so that a dead account delays no other.

pub mod bypass;
mod changes;
pub mod client;
mod dbfs;
pub mod doctor;
pub mod kernel;
mod live;
pub mod log;
mod metrics;
mod mounts;
pub mod places;
pub mod protocol;
mod purge;
mod refresh;
mod server;
mod stash;
mod status;
mod systemd;
mod tree;
mod work;
mod workspace;

use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, SetOnce};

use crate::secrets::Secrets;
use crate::table::{self, Plan, Settings};
use crate::{files, host, vfs};
use mounts::Mounts;
use places::Places;
use stash::Stash;
use tree::Tree;
use workspace::Workspace;

/// A daemon that was just stopped or killed can hold its lock for a moment more.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

pub struct Start {
    /// With none, the root of the last run.
    pub root: Option<PathBuf>,
    /// Log to the file, and close stderr once the socket is open.
    pub background: bool,
    /// Who asked through sudo.
    pub for_user: Option<u32>,
}

struct Daemon {
    places: Places,
    /// As they were at the start, which is when they take effect.
    settings: Settings,
    mounts: Arc<Mounts>,
    stash: Stash,
    workspace: Workspace,
    /// Held from reading the tables until the mounts know what is wanted of them.
    changing: Mutex<()>,
    /// The address of the metrics, or why they are not served.
    metrics: SetOnce<String>,
    /// Every mount has been tried once.
    ready: SetOnce<()>,
    stopping: SetOnce<()>,
    /// What was left unsent.
    stopped: SetOnce<Vec<String>>,
}

/// Serves until a signal or `lakemount stop`.
pub fn run(places: Places, start: Start) -> Result<()> {
    make_folders(&places)?;
    let _lock = lock(&places)?;
    log::start(start.background.then(|| places.log()))?;
    host::allow_many_descriptors();
    keep_fuse_buffers_untouched();
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(places, start));
    // A thread may be stuck on a dead account, and all that matters is stored by now.
    runtime.shutdown_background();
    result
}

async fn serve(places: Places, start: Start) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let daemon = Daemon::open(places, &start)?;
    let server = server::Server::start(daemon.clone(), listen(&daemon.places)?)?;
    // The daemon must not keep the folder that it was started in busy.
    std::env::set_current_dir("/")?;
    if start.background {
        nix::unistd::dup2_stderr(File::open("/dev/null")?)?;
    }
    tracing::info!(version = env!("CARGO_PKG_VERSION"), root = %daemon.mounts.tree.root().display(), "started");
    daemon.serve_metrics().await;
    tokio::spawn(daemon.clone().boot());
    // One that a command started must not speak for the service that ran the command.
    let mut is_awaited = !start.background;
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = daemon.stopping.wait() => break,
            _ = daemon.ready.wait(), if is_awaited => {
                systemd::notify("READY=1");
                is_awaited = false;
            }
            _ = hangup.recv() => drop(tokio::spawn(daemon.clone().refresh_unasked())),
        }
    }
    let _ = daemon.stopping.set(());
    if !start.background {
        systemd::notify("STOPPING=1\nSTATUS=Storing unsent changes");
    }
    let unsent = tokio::select! {
        unsent = daemon.mounts.stop() => unsent,
        _ = async { tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} } } => {
            vec!["a signal ended the wait; what is unsent stays in the journal".to_owned()]
        }
    };
    let _ = fs::remove_file(daemon.places.socket());
    let _ = daemon.stopped.set(unsent.clone());
    server.finish().await;
    ensure!(unsent.is_empty(), "{}", unsent.join("; "));
    tracing::info!("stopped");
    Ok(())
}

impl Daemon {
    fn open(places: Places, start: &Start) -> Result<Arc<Self>> {
        if !places.table().exists() {
            // A read-only config folder only rules out the commands that edit the table.
            let _ = files::replace(&places.table(), table::EMPTY.as_bytes());
        }
        let tree = Tree::open(&places, start.root.as_deref(), start.for_user)?;
        let plan = places.tables()?.plan()?;
        if plan.workspace().is_some() {
            tree.check_coverable()?;
        }
        let settings = plan.settings;
        let shared = vfs::Shared::open(vfs::Settings {
            memory_bytes: settings.memory,
            cache_bytes: settings.cache_size,
            cache_dir: settings.cache_folder.clone().unwrap_or_else(|| places.cache.clone()),
            journal_dir: places.journal(),
            speculate: settings.speculation,
        })?;
        let secrets = Secrets::new(&places.secrets());
        Ok(Arc::new(Self {
            mounts: Arc::new(Mounts::new(tree, shared, secrets.clone())),
            stash: Stash::new(secrets),
            workspace: Workspace::new(places.shared_table()),
            changing: Mutex::default(),
            metrics: SetOnce::new(),
            ready: SetOnce::new(),
            stopping: SetOnce::new(),
            stopped: SetOnce::new(),
            settings,
            places,
        }))
    }

    /// A port that is taken is no reason to leave the mounts down.
    async fn serve_metrics(self: &Arc<Self>) {
        let Some(address) = self.settings.metrics else { return };
        let outcome = metrics::serve(self.clone(), address).await.inspect_err(|error| tracing::error!("{error:#}"));
        let _ =
            self.metrics.set(outcome.map_or_else(|error| format!("{error:#}"), |at| format!("http://{at}/metrics")));
    }

    fn plan(&self) -> Result<Plan> {
        self.places.tables()?.plan()
    }
}

/// Each FUSE thread has a zeroed buffer of 16 MiB and uses little of it. Left to tune itself, glibc soon takes
/// such blocks from its heap and clears them, which makes all of it resident.
fn keep_fuse_buffers_untouched() {
    // SAFETY: `mallopt` only sets numbers in the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 15 << 20);
    }
}

fn make_folders(places: &Places) -> Result<()> {
    for folder in [&places.state, &places.config, &places.logs, &places.runtime] {
        files::private_folder(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    // Every user may ask the system's daemon what is mounted. The socket checks who is asking.
    if *places == Places::system() {
        fs::set_permissions(&places.runtime, fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

fn lock(places: &Places) -> Result<File> {
    let path = places.daemon_lock();
    let file = File::options().append(true).create(true).mode(0o600).open(&path);
    let file = file.with_context(|| format!("cannot write {}", path.display()))?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    while let Err(error) = file.try_lock() {
        ensure!(matches!(error, fs::TryLockError::WouldBlock), "cannot lock {}: {error}", path.display());
        if client::is_stuck(places) {
            Tree::abort_mounts(places)?;
        }
        let answers =
            || client::Client::connect(places).is_ok_and(|client| client.is_some_and(|client| client.is_serving()));
        ensure!(
            !answers() && Instant::now() < deadline,
            "a daemon is already running for {}; end it with `lakemount stop`",
            places.table().display()
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(file)
}

fn listen(places: &Places) -> Result<UnixListener> {
    let socket = places.socket();
    let _ = fs::remove_file(&socket);
    places
        .at_socket(UnixListener::bind)
        .and_then(|listener| fs::set_permissions(&socket, fs::Permissions::from_mode(0o666)).map(|()| listener))
        .with_context(|| format!("cannot listen at {}", socket.display()))
}
