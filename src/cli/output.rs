//! All printing. Nothing else writes to the terminal, so no control character reaches it raw.

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use comfy_table::{Table, presets};
use serde::Serialize;

use crate::terminal::{printable, printable_json};

pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints `data` as JSON, or else the lines.
    pub fn show(&self, data: &impl Serialize, lines: impl FnOnce() -> Vec<String>) -> Result<()> {
        if !self.json {
            return write(lines().iter().map(|line| printable(line) + "\n").collect::<String>().as_bytes());
        }
        write((printable_json(&serde_json::to_string_pretty(data)?) + "\n").as_bytes())
    }

    /// Prints one of a series: a line of JSON, or the lines, in place of the last on a terminal. False once nobody reads.
    pub fn show_next(&self, data: &impl Serialize, lines: impl FnOnce() -> Vec<String>) -> Result<bool> {
        let text = match self.json {
            true => printable_json(&serde_json::to_string(data)?),
            false => {
                let clear = if io::stdout().is_terminal() { "\x1b[H\x1b[J" } else { "" };
                lines().iter().fold(clear.to_owned(), |text, line| text + &printable(line) + "\n")
            }
        };
        Ok(try_write((text + "\n").as_bytes())?)
    }
}

pub fn say(line: &str) -> Result<()> {
    write((printable(line) + "\n").as_bytes())
}

pub fn write(bytes: &[u8]) -> Result<()> {
    Ok(try_write(bytes).map(drop)?)
}

/// False if a reader such as `head` has seen enough.
pub fn try_write(bytes: &[u8]) -> io::Result<bool> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}

pub fn complain(label: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{label}: {}", printable(message));
}

/// Aligned columns, or with no rows the line that says so.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    none: &str,
) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    if table.is_empty() { vec![none.into()] } else { table.lines().map(|line| line.trim_end().into()).collect() }
}

pub fn bytes(count: u64) -> String {
    indicatif::BinaryBytes(count).to_string()
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
