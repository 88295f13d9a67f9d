//! `fs`, and the session that it shares with `dbutils`.

mod locate;
mod name;
mod stores;
mod verbs;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::Context;
use super::arguments::Connect;
use super::output::{bytes, complain, counted};
use crate::host;
use crate::secrets::Secrets;
use crate::transfer::{Options, Report, Work};
use locate::Locator;
pub use locate::Settings;
use name::Top;
pub use name::{Dialect, Name};
use stores::Stores;
pub use verbs::Call;
use verbs::Listed;

const REDRAW_EVERY: Duration = Duration::from_millis(100);
/// For the threads that are removing their unfinished files.
const TIME_TO_TIDY: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
#[command(after_help = "A path is dbfs:/PATH, /mnt/..., /Volumes/..., a local path or a storage URL. Quote wildcards.")]
pub enum Command {
    /// List a folder, a file or what a wildcard matches
    Ls {
        #[arg(default_value = "dbfs:/")]
        path: String,
        /// Show sizes and times
        #[arg(short, long)]
        long: bool,
        /// Show whole paths
        #[arg(long)]
        absolute: bool,
        #[command(flatten)]
        tree: Tree,
    },
    /// Copy files or folders, replacing files of the same name
    Cp {
        #[command(flatten)]
        ends: Ends,
        /// Leave out the files that are there with the same size, time and recorded version
        #[arg(long)]
        skip_existing: bool,
        #[command(flatten)]
        tree: Tree,
    },
    /// Move files or folders
    Mv {
        #[command(flatten)]
        ends: Ends,
        #[command(flatten)]
        tree: Tree,
    },
    /// Remove files or folders
    Rm {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
        #[command(flatten)]
        tree: Tree,
    },
    /// Make folders, and those above them
    #[command(alias = "mkdirs")]
    Mkdir {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
        #[command(flatten)]
        connect: Connect,
    },
    /// Print files
    Cat {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
        #[command(flatten)]
        connect: Connect,
    },
}

#[derive(Args)]
pub struct Ends {
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<String>,
    target: String,
}

#[derive(Args)]
pub struct Tree {
    /// Take all that is in a folder
    #[arg(short, long, short_alias = 'R')]
    recursive: bool,
    #[command(flatten)]
    connect: Connect,
}

/// A runtime and its connections, for one call after another.
pub(super) struct Session<'a> {
    context: &'a Context,
    dialect: Dialect,
    stores: Stores,
    runtime: Option<Runtime>,
}

impl<'a> Session<'a> {
    pub fn new(context: &'a Context, dialect: Dialect) -> Result<Self> {
        host::allow_many_descriptors();
        host::limit_idle_memory(32 * host::MIB);
        let stores = Stores::new(Secrets::new(&context.places.secrets()));
        Ok(Session { context, dialect, stores, runtime: Some(Runtime::new()?) })
    }

    /// Runs a verb on some paths until it ends or `stopped` does. Either way the mounts learn of what was changed.
    pub fn call<T>(
        &self,
        paths: &[String],
        settings: Settings,
        stopped: impl AsyncFnOnce(&Work) -> anyhow::Error,
        verb: impl AsyncFnOnce(&Call, &[Name]) -> Result<T>,
    ) -> Result<(T, Report)> {
        let names: Vec<Name> = paths.iter().map(|path| Name::parse(path, self.dialect)).collect::<Result<_>>()?;
        let has_url = names.iter().any(|name| matches!(name.top, Top::Url(..)));
        ensure!(
            has_url || settings.given.is_empty(),
            "--config, --auth and --endpoint are for URLs; a mount has its own"
        );
        self.runtime.as_ref().expect("it goes only with the session").block_on(async {
            let locator = Locator::new(self.context, &self.stores, settings, &names).await?;
            let call = Call { locator, work: Arc::default(), dialect: self.dialect };
            let outcome = tokio::select! {
                biased;
                reason = stopped(&call.work) => Err(reason),
                outcome = verb(&call, &names) => outcome,
            };
            call.locator.finish().await;
            let report = call.work.report();
            let kinds = report.failed.iter().map(|failure| &failure.error);
            let mut kinds = kinds.chain(outcome.as_ref().err().and_then(|error| error.downcast_ref()));
            if kinds.any(|error| error.kind == crate::error::ErrorKind::Denied) {
                self.stores.clear().await;
            }
            Ok((outcome?, report))
        })
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(|runtime| runtime.shutdown_timeout(TIME_TO_TIDY));
    }
}

impl Command {
    pub(super) fn run(self, context: &Context) -> Result<()> {
        let (session, out) = (Session::new(context, Dialect::Shell)?, &context.out);
        let settings = |connect: Connect| anyhow::Ok(Settings { given: connect.config()?, ..Settings::default() });
        // With nothing to tidy, a signal may end the process as usual.
        let never = async |_: &Work| std::future::pending().await;
        let copy = |Ends { mut sources, target }, tree: Tree, options: Options| {
            sources.push(target);
            let options = Options { recursive: tree.recursive, keeps_times: true, ..options };
            session.call(&sources, settings(tree.connect)?, interrupted, async |call, names| {
                call.copy(&names[..names.len() - 1], &names[names.len() - 1], options).await
            })
        };
        let (verb, ((), report)) = match self {
            Self::Ls { path, long, absolute, tree: Tree { recursive, connect } } => {
                let list = async |call: &Call, names: &[Name]| call.list(&names[0], recursive).await;
                let (entries, report) = session.call(&[path], settings(connect)?, never, list)?;
                out.show(&entries, || entries.iter().map(|entry| line(entry, long, absolute)).collect())?;
                return conclude(&report);
            }
            Self::Cat { paths, connect } => {
                let print = |piece: bytes::Bytes| Ok(super::output::try_write(&piece)?);
                let cat = async |call: &Call, names: &[Name]| {
                    for name in names {
                        call.read(name, u64::MAX, print).await?;
                    }
                    Ok(())
                };
                return session.call(&paths, settings(connect)?, never, cat).map(drop);
            }
            Self::Mkdir { paths, connect } => {
                let make = async |call: &Call, names: &[Name]| {
                    for name in names {
                        call.make_folder(name).await?;
                    }
                    Ok(names.iter().map(Name::to_string).collect::<Vec<_>>())
                };
                let (folders, _) = session.call(&paths, settings(connect)?, never, make)?;
                return out.show(&json!({"folders": folders}), Vec::new);
            }
            Self::Cp { ends, skip_existing, tree } => {
                ("Copied", copy(ends, tree, Options { skips_existing: skip_existing, ..Options::default() })?)
            }
            Self::Mv { ends, tree } => ("Moved", copy(ends, tree, Options { moves: true, ..Options::default() })?),
            Self::Rm { paths, tree: Tree { recursive, connect } } => {
                let remove = async |call: &Call, names: &[Name]| call.remove(names, recursive).await;
                ("Removed", session.call(&paths, settings(connect)?, interrupted, remove)?)
            }
        };
        out.show(&report, || vec![summary(verb, &report)])?;
        conclude(&report)
    }
}

fn line(entry: &Listed, long: bool, absolute: bool) -> String {
    let name = if absolute { &entry.path } else { &entry.name };
    if !long {
        return name.clone();
    }
    let time = jiff::Timestamp::from_millisecond(entry.modified_ms).unwrap_or_default().strftime("%FT%TZ");
    format!("{:4} {:>14}  {time}  {name}", if entry.is_dir { "dir" } else { "file" }, entry.size)
}

fn summary(verb: &str, report: &Report) -> String {
    let Report { files, skipped, renamed_folders, .. } = *report;
    if renamed_folders > 0 {
        return format!("{verb} {}.", counted(renamed_folders, "folder"));
    }
    let skipped = if skipped > 0 { format!(" Skipped {skipped} already there.") } else { String::new() };
    format!("{verb} {}, {}.{skipped}", counted(files, "file"), bytes(report.bytes))
}

fn conclude(report: &Report) -> Result<()> {
    report.failed.iter().for_each(|failure| complain("failed", &format!("{}: {}", failure.path, failure.error)));
    ensure!(report.failed.is_empty(), "{} failed; the rest is done", counted(report.failed.len() as u64, "path"));
    Ok(())
}

/// Shows the progress, on a terminal, until a signal asks for the end.
async fn interrupted(work: &Work) -> anyhow::Error {
    let wait = async {
        let [mut interrupt, mut terminate, mut hangup] =
            [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?];
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
            Err(error) = draw(work) => return Err(error),
        }
        let done = counted(work.progress.files_done.load(Relaxed), "file");
        Ok(anyhow!("interrupted after {done}; no partial file is left, and `cp --skip-existing` resumes a copy"))
    };
    wait.await.unwrap_or_else(|error| error)
}

async fn draw(work: &Work) -> Result<Infallible> {
    let by_bytes = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} left {msg}")?;
    let by_files = ProgressStyle::with_template("{wide_bar} {per_sec} {eta} left {msg}")?;
    // Dropping it clears it.
    let (bar, progress) = (ProgressBar::new(0), &work.progress);
    loop {
        tokio::time::sleep(REDRAW_EVERY).await;
        let files = (progress.files_done.load(Relaxed), progress.files_total.load(Relaxed));
        let bytes = (progress.bytes_done.load(Relaxed), progress.bytes_total.load(Relaxed));
        let (style, (done, total)) = if bytes.1 > 0 { (&by_bytes, bytes) } else { (&by_files, files) };
        bar.set_style(style.clone());
        bar.set_length(total);
        bar.set_position(done);
        bar.set_message(format!("{}/{} files", files.0, files.1));
    }
}
