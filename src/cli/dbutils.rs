//! The process behind the Python package: a line of JSON in on stdin, a line out on stdout, and so on.
//!
//! It lives as long as the notebook, which keeps its connections warm, and ends when its stdin is closed.
//! Both ends ship in one wheel, so the lines have no version.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{json, to_string};
use tokio::sync::SetOnce;

use super::fs::{Call, Dialect, Name, Session, Settings};
use super::{Context, mounts, output, spark};
use crate::daemon::protocol::{Changed, Refreshed, Request};
use crate::error::{Error, ErrorKind};
use crate::secrets::Secrets;
use crate::source::Config;
use crate::table::{Change, DBFS_ROOT, Given, Kind};
use crate::transfer::{Options, Work};

const FAILURES_NAMED: usize = 20;

#[derive(Deserialize)]
struct Question {
    #[serde(flatten)]
    verb: Verb,
    #[serde(default)]
    paths: Vec<String>,
    /// The `extra_configs` of a mount, or for a URL the settings of the Spark session.
    #[serde(default)]
    config: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(tag = "verb", rename_all = "kebab-case")]
enum Verb {
    Ls,
    Cp { recurse: bool },
    Mv { recurse: bool },
    Rm { recurse: bool },
    Mkdirs,
    Put { contents: String, overwrite: bool },
    Head { max_bytes: u64 },
    Mount { source: String, mount_point: String, update: bool },
    Unmount { mount_point: String },
    Mounts,
    RefreshMounts,
    GetSecret { scope: String, key: String },
    ListSecrets { scope: String },
    ListScopes,
    SparkConf,
}

pub(super) fn run(context: &Context) -> Result<()> {
    static HUNG_UP: SetOnce<()> = SetOnce::const_new();
    let (send, questions) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let _ = io::stdin().lines().map_while(Result::ok).try_for_each(|line| send.send(line));
        let _ = HUNG_UP.set(());
    });
    let helper = Helper { context, session: Session::new(context, Dialect::Notebook)?, hung_up: &HUNG_UP };
    for line in questions {
        // Serde's message is left out: it can quote the line, and so a secret.
        let question =
            serde_json::from_str(&line).map_err(|_| anyhow!("an argument has the wrong type or is negative"));
        let answer = question.and_then(|question| helper.answer(question)).or_else(|error| failed(&error))?;
        output::write((answer + "\n").as_bytes())?;
    }
    Ok(())
}

fn done(value: impl Serialize, printed: &[String]) -> Result<String> {
    Ok(format!(r#"{{"value":{},"printed":{}}}"#, to_string(&value)?, to_string(printed)?))
}

fn kind_of(error: &anyhow::Error) -> Option<ErrorKind> {
    error.downcast_ref::<Error>().map(|error| error.kind)
}

/// Notebooks look for the names of Java's exceptions in the text.
fn failed(error: &anyhow::Error) -> Result<String> {
    let java = match kind_of(error) {
        Some(ErrorKind::NotFound) => "java.io.FileNotFoundException: ",
        Some(ErrorKind::AlreadyExists) => "org.apache.hadoop.fs.FileAlreadyExistsException: ",
        Some(ErrorKind::Denied) => "java.nio.file.AccessDeniedException: ",
        _ => "",
    };
    let lines: Vec<String> = format!("{java}{error:#}").split('\n').map(crate::terminal::printable).collect();
    Ok(json!({"error": lines.join("\n"), "kind": kind_of(error)}).to_string())
}

struct Helper<'a> {
    context: &'a Context,
    session: Session<'a>,
    hung_up: &'a SetOnce<()>,
}

impl Helper<'_> {
    fn answer(&self, Question { verb, paths, config }: Question) -> Result<String> {
        let (context, config) = (self.context, Config::from_iter(config));
        let secrets = Secrets::new(&context.places.secrets());
        let copy = |options| {
            self.fs::<2, _>(&paths, &config, async |call, [from, to]| {
                call.copy(std::slice::from_ref(from), to, options).await
            })?;
            done(true, &[])
        };
        match verb {
            Verb::Ls => {
                let entries = self.fs(&paths, &config, async |call, [name]| call.list(name, false).await)?;
                done(Vec::from_iter(entries.iter().map(|it| (&it.path, &it.name, it.size, it.modified_ms))), &[])
            }
            // As on Databricks a copy is new, so that a stream does not pass it over as too old.
            Verb::Cp { recurse } => copy(Options { recursive: recurse, ..Options::default() }),
            Verb::Mv { recurse } => {
                copy(Options { recursive: recurse, moves: true, keeps_times: true, ..Options::default() })
            }
            Verb::Rm { recurse } => {
                let remove = async |call: &Call, names: &[Name; 1]| match call.remove(names, recurse).await {
                    Err(error) if kind_of(&error) == Some(ErrorKind::NotFound) => Ok(false),
                    outcome => outcome.map(|()| true),
                };
                done(self.fs(&paths, &config, remove)?, &[])
            }
            Verb::Mkdirs => {
                self.fs(&paths, &config, async |call, [name]| call.make_folder(name).await)?;
                done(true, &[])
            }
            Verb::Put { contents, overwrite } => {
                let wrote = format!("Wrote {} bytes.", contents.len());
                self.fs(&paths, &config, async |call, [name]| call.put(name, contents.into(), overwrite).await)?;
                done(true, &[wrote])
            }
            Verb::Head { max_bytes } => {
                let mut head = Vec::new();
                let take = |piece: bytes::Bytes| {
                    head.extend_from_slice(&piece);
                    Ok(true)
                };
                let size = self.fs(&paths, &config, async |call, [name]| call.read(name, max_bytes, take).await)?;
                let note = (size > max_bytes).then(|| format!("[Truncated to first {max_bytes} bytes]"));
                done(String::from_utf8_lossy(&head), note.as_slice())
            }
            Verb::Mount { source, mount_point, update } => {
                let given =
                    Given { name: mount_point, source: Some(source), config, local: false, if_not_exists: false };
                let change =
                    if update { Change::UpdateMount { given } } else { Change::Add { kind: Kind::Mount, given } };
                done(true, &self.change(change)?.notes)
            }
            Verb::Unmount { mount_point } => {
                let changed = self.change(Change::Remove { kind: Kind::Mount, name: mount_point })?;
                done(true, &[format!("{} has been unmounted.", changed.name)])
            }
            Verb::Mounts => {
                let all = mounts::all(context)?.into_iter().map(|mount| (mount.mount_point, mount.source.to_string()));
                let mut all: BTreeMap<String, String> = all.collect();
                all.entry(DBFS_ROOT.into()).or_insert("DatabricksRoot".into());
                done(Vec::from_iter(all.iter().map(|(point, source)| (point, source, ""))), &[])
            }
            Verb::RefreshMounts => {
                // A mount that stays down is no reason to stop a notebook that may not use it.
                let report: Refreshed = context.started_daemon()?.call(Request::Refresh { dry_run: false })?;
                let problems = [report.failed, report.skipped].concat();
                done(true, &if problems.is_empty() { vec!["Mounts successfully refreshed.".into()] } else { problems })
            }
            Verb::GetSecret { scope, key } => {
                let is_absent = || {
                    let lacks_key =
                        || secrets.keys(&scope).map(|keys| !keys.iter().any(|it| it.eq_ignore_ascii_case(&key)));
                    secrets.has_scope(&scope).and_then(|has| if has { lacks_key() } else { Ok(true) }).unwrap_or(false)
                };
                // A key that is no name may be a secret in the wrong place.
                let is_name = crate::secrets::checked_name("key", &key).is_ok();
                match secrets.get(&scope, &key) {
                    Err(error) if is_name && is_absent() => {
                        bail!("Secret does not exist with scope: {scope} and key: {key} ({error:#})")
                    }
                    value => done(BASE64_STANDARD.encode(value?), &[]),
                }
            }
            Verb::ListSecrets { scope } => done(secrets.keys(&scope)?, &[]),
            Verb::ListScopes => done(Vec::from_iter(secrets.scopes()?.into_iter().map(|scope| scope.name)), &[]),
            Verb::SparkConf => done(spark::settings(context)?, &[]),
        }
    }

    fn change(&self, change: Change) -> Result<Changed> {
        self.context.started_daemon()?.call(Request::Change { change, force: false })
    }

    /// Runs a verb of `fs` on `N` paths. Any file that fails makes the call fail.
    fn fs<const N: usize, T>(
        &self,
        paths: &[String],
        ambient: &Config,
        verb: impl AsyncFnOnce(&Call, &[Name; N]) -> Result<T>,
    ) -> Result<T> {
        let settings = Settings { ambient: ambient.clone(), ..Settings::default() };
        let stopped = async |_: &Work| {
            self.hung_up.wait().await;
            anyhow!("interrupted")
        };
        let (value, report) =
            self.session.call(paths, settings, stopped, async |call, names| verb(call, names.try_into()?).await)?;
        let Some(first) = report.failed.first() else { return Ok(value) };
        let named = report.failed.iter().take(FAILURES_NAMED).map(|it| format!("\n{}: {}", it.path, it.error));
        let count = output::counted(report.failed.len() as u64, "path");
        Err(first.error.kind.because(format!("{count} failed:{}", named.collect::<String>())).into())
    }
}
