//! From TOML text to entries. An error gives the line but never quotes it, as it may hold a secret.

use std::fmt::Display;
use std::ops::Range;

use anyhow::anyhow;
use toml_edit::{Document, Item, TableLike, Value};

use super::options::{self, FIELDS};
use super::{Entry, Fault, Id, Kind, MANAGED_FOLDER, Settings, Table, VERSION, grants, names};
use crate::source::{Config, Source};

const MAX_ENTRIES: usize = 1000;
/// What comes along from a web page or a chat, and is hard to see.
const PASTED: [(&[char], &str); 4] = [
    (&['\r'], "; save the file with LF or CRLF line endings"),
    (&['“', '”', '‘', '’'], "; replace the curly quotes with straight ones"),
    (&['\u{a0}', '\u{200b}'], "; the line holds a no-break or invisible space, so type it again"),
    (&['`'], "; remove the back quotes"),
];

pub(super) struct Misread {
    line: usize,
    message: String,
}

type Result<T> = std::result::Result<T, Misread>;

impl Misread {
    pub fn in_file(self, file: &dyn Display) -> anyhow::Error {
        anyhow!("{file}, line {}: {}", self.line, self.message)
    }
}

pub(super) fn table(text: &str, shared: bool) -> Result<Table> {
    if text.trim().is_empty() {
        // A save that failed must not unmount everything.
        return Err(Misread {
            line: 1,
            message: format!("the file is empty; to mount nothing, write `version = {VERSION}`"),
        });
    }
    let reader = Reader { newlines: text.match_indices('\n').map(|(at, _)| at).collect(), shared };
    let document = Document::parse(text).map_err(|error| {
        let line = reader.line(error.span());
        let is_there = |pasted| text.lines().nth(line - 1).is_some_and(|line| line.contains(pasted));
        let hint = PASTED.iter().find(|(pasted, _)| is_there(*pasted)).map_or("", |(_, hint)| hint);
        Misread { line, message: format!("this is not TOML: {}{hint}", error.message().trim()) }
    })?;
    let root = document.as_table();
    match root.get("version").map(|_| reader.text(root, "version")).transpose()?.map(|version| version.parse()) {
        None | Some(Ok(VERSION)) => {}
        Some(Ok(version)) if version > VERSION => {
            let message =
                format!("version {version} is from a newer release, and this one reads {VERSION}; upgrade lakemount");
            return Err(reader.at(root, "version", message));
        }
        _ => return Err(reader.at(root, "version", format!("write `version = {VERSION}`"))),
    }
    let sections = Kind::ALL.map(|kind| kind.spelling().0);
    reader.only(root, &[&["version", "settings"], &sections[..]].concat())?;
    let mut table = Table::default();
    if !shared {
        table.settings = reader.settings(root)?;
    }
    for kind in Kind::ALL {
        for (index, section) in reader.sections(root, kind)?.into_iter().enumerate() {
            let mut id = Id { kind, name: String::new(), shared, index, line: reader.line(section.span()) };
            if table.entries.len() + table.faults.len() == MAX_ENTRIES {
                let message =
                    format!("a table holds at most {MAX_ENTRIES} entries; remove some, or mount a folder above them");
                return Err(Misread { line: id.line, message });
            }
            match reader.entry(section, &mut id) {
                Ok(entry) => table.entries.push(entry),
                Err(Misread { line, message }) => table.faults.push(Fault { id: Id { line, ..id }, message }),
            }
        }
    }
    Ok(table)
}

struct Reader {
    newlines: Vec<usize>,
    shared: bool,
}

impl Reader {
    fn settings(&self, root: &dyn TableLike) -> Result<Settings> {
        let mut settings = Settings::default();
        if let Some(section) = root.get("settings") {
            let section = section.as_table_like().ok_or_else(|| self.at(root, "settings", "write [settings]"))?;
            self.only(section, &Settings::KEYS)?;
            for (key, _) in section.iter() {
                settings.set(key, &self.text(section, key)?).map_err(|error| self.at(section, key, error))?;
            }
        }
        Ok(settings)
    }

    fn sections<'a>(&self, root: &'a dyn TableLike, kind: Kind) -> Result<Vec<&'a toml_edit::Table>> {
        let name = kind.spelling().0;
        match (root.get(name), kind) {
            (None, _) => Ok(Vec::new()),
            (Some(Item::Table(section)), Kind::Workspace) if !section.is_dotted() => Ok(vec![section]),
            (_, Kind::Workspace) => Err(self.at(root, name, "write [workspace], once, with single brackets")),
            (Some(Item::ArrayOfTables(sections)), _) => Ok(sections.iter().collect()),
            _ => Err(self.at(root, name, format!("begin each {name} with [[{name}]], in double brackets"))),
        }
    }

    /// Fills in `id.name` as soon as it is known, so that a bad entry can still be named and removed.
    fn entry(&self, section: &toml_edit::Table, id: &mut Id) -> Result<Entry> {
        let (kind, line) = (id.kind, id.line);
        let (heading, name_key, source_key) = kind.spelling();
        let optional = |key: &str| section.get(key).map(|_| self.text(section, key)).transpose();
        let missing = |key| Misread { line, message: format!("this {heading} needs `{key} = \"...\"`") };
        let mut name = None;
        if let Some(key) = name_key {
            name = optional(key)?
                .map(|name| names::checked(kind, &name))
                .transpose()
                .map_err(|e| self.at(section, key, e))?;
            id.name = name.clone().unwrap_or_default();
        }
        let own: &[&str] = match kind {
            Kind::Mount => &["owner"],
            Kind::Volume => &["owner", "managed", "dropped"],
            Kind::Workspace => &["owner", "allow"],
            Kind::Location | Kind::VolumeRoot => &[],
        };
        // A location lends its credential and `read_only`, and no other option.
        let fields = &FIELDS.map(|(key, _)| key)[..if kind == Kind::Location { 3 } else { FIELDS.len() }];
        self.only(section, &[name_key.as_slice(), &[source_key, "config"], fields, own].concat())?;
        if let (Some(key), None, false) = (name_key, name, kind == Kind::VolumeRoot) {
            return Err(missing(key));
        }
        let source = optional(source_key)?.ok_or_else(|| missing(source_key))?;
        let (source, mut config) = Source::parse(&source).map_err(|error| self.at(section, source_key, error))?;
        if let Some(item) = section.get("config") {
            let advice = || self.at(section, "config", format!("write [{heading}.config], and its keys below it"));
            self.flatten(item.as_table_like().ok_or_else(advice)?, "", &mut config)?;
        }
        for (key, name) in FIELDS {
            let Some(value) = optional(key)? else { continue };
            options::Options::take(&mut Config::from_iter([(name, &value)])).map_err(|e| self.at(section, key, e))?;
            if config.insert(name, &value).is_some_and(|other| other != value) {
                return Err(self.at(section, key, format!("{key} is also set as {name}; keep one")));
            }
        }
        let config_line = section.key("config").map_or(line, |key| self.line(key.span()));
        let config = options::checked_config(&config, &source)
            .map_err(|error| Misread { line: config_line, message: error.to_string() })?;
        let managed = optional("managed")?.map_or(Ok(false), |value| options::flag("managed", &value));
        let managed = managed.map_err(|error| self.at(section, "managed", error))?;
        check_folder(&source, managed).map_err(|message| self.at(section, source_key, message))?;
        let dropped = optional("dropped")?;
        if dropped.is_some() && !managed {
            return Err(self.at(section, "dropped", "only a managed volume is kept once dropped; remove the entry"));
        }
        // Users differ from host to host, so whoever joined a workspace owns all of its mounts.
        let owner = optional("owner")?.filter(|_| !self.shared);
        Ok(Entry { id: id.clone(), source, config, owner, managed, dropped, allow: self.allow(section)? })
    }

    fn allow(&self, section: &dyn TableLike) -> Result<Vec<String>> {
        let Some(item) = section.get("allow") else { return Ok(Vec::new()) };
        let texts = item.as_array().and_then(|array| array.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
        let texts = texts.ok_or_else(|| self.at(section, "allow", "allow is a list, such as [\"scope=lake\"]"))?;
        texts.into_iter().map(|text| grants::checked(text).map_err(|error| self.at(section, "allow", error))).collect()
    }

    /// TOML reads an unquoted `a.b.c` as nested tables; people mean one key.
    fn flatten(&self, table: &dyn TableLike, prefix: &str, config: &mut Config) -> Result<()> {
        for (key, item) in table.iter() {
            if let Some(inner) = item.as_table_like() {
                self.flatten(inner, &format!("{prefix}{key}."), config)?;
            } else if prefix.is_empty() && FIELDS.iter().any(|(field, _)| *field == key) {
                return Err(self.at(
                    table,
                    key,
                    format!("{key} is not a config key; move it above the config heading"),
                ));
            } else {
                let value = self.text(table, key)?;
                if config.insert(&format!("{prefix}{key}"), &value).is_some_and(|earlier| earlier != value) {
                    return Err(self.at(table, key, "this key already has another value; keep one of the two"));
                }
            }
        }
        Ok(())
    }

    fn text(&self, table: &dyn TableLike, key: &str) -> Result<String> {
        let value = table.get(key).and_then(Item::as_value).and_then(plain_text);
        value.ok_or_else(|| self.at(table, key, "expected one value, such as text in quotes"))
    }

    fn only(&self, table: &dyn TableLike, known: &[&str]) -> Result<()> {
        let Some((key, _)) = table.iter().find(|(key, _)| !known.contains(key)) else { return Ok(()) };
        let is_word = key.len() <= 20 && key.chars().all(|c| c.is_ascii_alphabetic() || "-_ ".contains(c));
        let distance = |known: &&&str| strsim::damerau_levenshtein(&key.to_lowercase(), known);
        let advice = match is_word.then(|| known.iter().min_by_key(distance).filter(|near| distance(near) <= 2)) {
            _ if known.contains(&"config") && key.split('.').next() == Some("fs") => {
                "put it under a config heading".into()
            }
            Some(Some(near)) => format!("did you mean `{near}`?"),
            _ => format!("the keys here are {}", known.join(", ")),
        };
        let shown = if is_word { format!(" `{key}`") } else { String::new() };
        Err(self.at(table, key, format!("unknown key{shown}; {advice}")))
    }

    fn at(&self, table: &dyn TableLike, key: &str, message: impl Display) -> Misread {
        Misread { line: self.line(table.key(key).and_then(|key| key.span())), message: message.to_string() }
    }

    fn line(&self, span: Option<Range<usize>>) -> usize {
        span.map_or(0, |span| self.newlines.partition_point(|newline| *newline < span.start)) + 1
    }
}

/// A value means the same with or without its quotes.
pub(super) fn plain_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.value().trim().to_owned()),
        Value::Integer(number) => Some(number.value().to_string()),
        Value::Float(number) => Some(number.value().to_string()),
        Value::Boolean(flag) => Some(flag.value().to_string()),
        Value::Datetime(time) => Some(time.value().to_string()),
        Value::Array(_) | Value::InlineTable(_) => None,
    }
}

/// `purge` deletes all of a managed volume's folder, so that must be one that lakemount could have made.
fn check_folder(source: &Source, managed: bool) -> std::result::Result<(), String> {
    let url = source.to_string();
    let is_id = |id: &str| id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    match url.split_once(&format!("/{MANAGED_FOLDER}")) {
        Some((_, rest)) if managed && rest.strip_prefix("/volumes/").is_some_and(is_id) => Ok(()),
        _ if managed => Err("this is not a managed volume's folder; make one with `lakemount volumes create`".into()),
        Some(_) => Err(format!("{MANAGED_FOLDER} is reserved for managed volumes; choose another folder")),
        None => Ok(()),
    }
}
