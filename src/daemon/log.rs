//! The daemon's log: one line an event, as text with fields or as JSON, on stderr or in a file of bounded size.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

use crate::terminal::{printable, printable_json};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use super::systemd;

/// The file is set aside at this size, and one older file is kept.
const MAX_FILE: u64 = 4 << 20;

pub fn start(file: Option<PathBuf>) -> Result<()> {
    let level = match std::env::var("LAKEMOUNT_LOG") {
        Ok(level) if !level.is_empty() => {
            level.parse().ok().context("LAKEMOUNT_LOG must be off, error, warn, info, debug or trace")?
        }
        _ => LevelFilter::INFO,
    };
    let is_json = match std::env::var("LAKEMOUNT_LOG_FORMAT").unwrap_or_default().to_lowercase().as_str() {
        "" | "text" => false,
        "json" => true,
        _ => bail!("LAKEMOUNT_LOG_FORMAT must be text or json"),
    };
    let sink = match file {
        Some(path) => Sink::File(open(&path).with_context(|| format!("cannot write {}", path.display()))?, path),
        None => Sink::Stderr,
    };
    // Libraries stay quiet at every level: their debug lines hold URLs and headers, and so credentials.
    let targets = Targets::new().with_target("lakemount", level).with_target("fuser", level.min(LevelFilter::ERROR));
    let is_journal = matches!(sink, Sink::Stderr) && systemd::logs_to_journal();
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).log_internal_errors(false);
    let lines = lines.with_writer(Log { sink: Mutex::new(sink), is_json, is_journal });
    let lines = match (is_json, is_journal) {
        (true, _) => lines.json().flatten_event(true).boxed(),
        (_, true) => lines.without_time().with_level(false).boxed(),
        _ => lines.boxed(),
    };
    tracing_subscriber::registry().with(lines).with(targets).init();
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    Ok(())
}

struct Log {
    sink: Mutex<Sink>,
    is_json: bool,
    is_journal: bool,
}

struct Event<'a>(&'a Log, Level);

impl<'a> MakeWriter<'a> for Log {
    type Writer = Event<'a>;

    fn make_writer(&'a self) -> Event<'a> {
        Event(self, Level::INFO)
    }

    fn make_writer_for(&'a self, event: &tracing::Metadata<'_>) -> Event<'a> {
        Event(self, *event.level())
    }
}

impl Write for Event<'_> {
    /// Takes one whole event.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let (Event(log, level), text) = (&*self, String::from_utf8_lossy(event));
        let line = if log.is_json { printable_json(text.trim_end()) } else { printable(text.trim_end()) };
        // The journal takes a syslog priority from the start of a line.
        let priority = match *level {
            _ if !log.is_journal => "",
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        log.sink.lock().append(&format!("{priority}{line}\n")).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Sink {
    Stderr,
    File(File, PathBuf),
}

fn open(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(path)
}

impl Sink {
    fn append(&mut self, line: &str) -> io::Result<()> {
        let Self::File(file, path) = self else { return io::stderr().write_all(line.as_bytes()) };
        if file.metadata()?.len() >= MAX_FILE {
            // It fails if someone has removed the file, and then there is nothing to keep.
            let _ = fs::rename(&path, path.with_extension("log.1"));
            *file = open(path)?;
        }
        file.write_all(line.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_stays_bounded_and_one_line_an_event() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("lakemount.log");
        let log =
            Log { sink: Sink::File(open(&path).unwrap(), path.clone()).into(), is_json: false, is_journal: false };
        let mut sink = log.make_writer();
        for _ in 0..70 {
            sink.write_all(&[b'x'; 1 << 17]).unwrap();
        }
        sink.write_all(b"a\x1b[2J\nb\n").unwrap();
        let sizes: Vec<_> =
            fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).collect();
        assert!(sizes.len() == 2 && sizes.iter().all(|size| *size < MAX_FILE + (1 << 18)), "{sizes:?}");
        assert!(fs::read_to_string(path).unwrap().ends_with("\na\\u{1b}[2J\\nb\n"));
    }
}
