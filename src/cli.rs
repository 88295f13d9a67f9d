//! The command line: parse, call, print. One file for each family of commands.

mod arguments;
mod cache;
mod dbutils;
mod demo;
mod doctor;
mod fs;
mod lifecycle;
mod locations;
mod manual;
mod mounts;
mod output;
mod recover;
mod secrets;
mod spark;
mod status;
mod volumes;
mod workspace;

use std::process::ExitCode;

use anyhow::{Context as _, Result};
use clap::error::{ContextKind, ContextValue};
use clap::{Parser, Subcommand};

use crate::daemon::client::Client;
use crate::daemon::places::{HOME_VARIABLE, Places};
use crate::daemon::protocol::{Changed, Request};
use crate::table::{Change, Plan};
use crate::terminal::printable;
use output::Output;

/// Databricks' file system for any Linux machine: Azure storage under /mnt and /Volumes
#[derive(Parser)]
#[command(name = "lakemount", version, after_help = "Try `lakemount demo`. Exit status: 0, 1 failed, 2 misused.")]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print data as JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show a working mount, with no cloud account and no set-up
    Demo,
    #[command(flatten)]
    Mounts(mounts::Command),
    /// Keep credentials in secret scopes
    #[command(subcommand)]
    Secrets(secrets::Command),
    /// Give a URL prefix one credential for all that is under it
    #[command(subcommand)]
    Locations(locations::Command),
    /// Manage /Volumes/CATALOG/SCHEMA/VOLUME
    #[command(subcommand)]
    Volumes(volumes::Command),
    /// Share one mount table and one DBFS root between hosts
    #[command(subcommand)]
    Workspace(workspace::Command),
    /// List, copy, move and remove files, on mounts, local paths and storage URLs
    #[command(subcommand)]
    Fs(fs::Command),
    /// Print the settings under which Spark takes dbfs:/, /mnt and /Volumes paths
    SparkConf,
    /// Answer the Python package's calls
    #[command(hide = true)]
    Dbutils,
    /// Fill, empty or inspect the disk cache
    #[command(subcommand)]
    Cache(cache::Command),
    #[command(flatten)]
    Status(status::Command),
    /// List, save, retry or discard changes that lost a conflict or were refused
    Recover(recover::Arguments),
    /// Check each link from this machine to the blobs, and name the fix for the first that is broken
    Doctor(doctor::Arguments),
    #[command(flatten)]
    Lifecycle(lifecycle::Command),
    #[command(flatten)]
    Manual(manual::Command),
}

pub fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| made_safe(error).exit());
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::complain("error", &format!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    let context = &Context { places: Places::of_this_user()?, out: Output { json: cli.json } };
    match cli.command {
        Command::Demo => demo::run(),
        Command::Mounts(command) => command.run(context),
        Command::Secrets(command) => command.run(context),
        Command::Locations(command) => command.run(context),
        Command::Volumes(command) => command.run(context),
        Command::Workspace(command) => command.run(context),
        Command::Fs(command) => command.run(context),
        Command::SparkConf => spark::run(context),
        Command::Dbutils => dbutils::run(context),
        Command::Cache(command) => command.run(context),
        Command::Status(command) => command.run(context),
        Command::Recover(arguments) => arguments.run(context),
        Command::Doctor(arguments) => arguments.run(context),
        Command::Lifecycle(command) => command.run(context),
        Command::Manual(command) => command.run(),
    }
}

/// Clap quotes a stray argument, which is often a credential that the shell split off.
fn made_safe(mut error: clap::Error) -> clap::Error {
    let is_unknown = error.kind() == clap::error::ErrorKind::UnknownArgument;
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand] {
        let Some(ContextValue::String(text)) = error.get(kind) else { continue };
        let is_word = text.len() <= 24 && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let may_show =
            if is_unknown { is_word && text.starts_with('-') } else { is_word || kind == ContextKind::InvalidArg };
        error.insert(kind, ContextValue::String(if may_show { printable(text) } else { "...".into() }));
        if !may_show {
            error.remove(ContextKind::Suggested);
        }
    }
    error
}

struct Context {
    places: Places,
    out: Output,
}

impl Context {
    /// The user's own daemon or, for a user who has none, the system's.
    fn any_daemon(&self) -> Result<Option<Client>> {
        let has_own = std::env::var_os(HOME_VARIABLE).is_some() || self.places.table().exists();
        match Client::connect(&self.places)? {
            None if !has_own => Client::connect(&Places::system()),
            own => Ok(own),
        }
    }

    fn daemon(&self) -> Result<Client> {
        self.any_daemon()?.context("the daemon is not running; start it with `lakemount start`")
    }

    fn started_daemon(&self) -> Result<Client> {
        Client::connect_or_start(&self.places, None)
    }

    /// What the tables say, which takes no daemon.
    fn plan(&self) -> Result<Plan> {
        self.places.tables()?.plan()
    }

    fn change(&self, change: Change, force: bool, describe: impl FnOnce(&Changed) -> String) -> Result<()> {
        let changed: Changed = self.started_daemon()?.call(Request::Change { change, force })?;
        self.out.show(&changed, || vec![describe(&changed)])?;
        changed.notes.iter().for_each(|note| output::complain("note", note));
        Ok(())
    }
}
