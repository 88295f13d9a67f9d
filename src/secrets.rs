//! Secret scopes, and the `{{secrets/scope/key}}` references that lead into them.
//!
//! A scope is a folder with a record that names its backend, and a backend is a `keyring-core` store.

mod file_store;
mod folder;
mod key_vault;
mod read_only;
mod reference;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use keyring_core::{CredentialStore, Entry};
use serde::{Deserialize, Serialize};

use crate::error::ErrorKind;
use crate::files;
use crate::source::{Config, Resolver};
use file_store::FileStore;
use folder::Folder;
use key_vault::KeyVault;
use read_only::ReadOnly;
pub use reference::Reference;

pub const MAX_VALUE: usize = 128 << 10;
const MAX_NAME: usize = 128;
const VERSION: u32 = 1;
const RECORD: &str = "scope.json";
/// Ends each scope's folder name, since `.` and `..` are legal scope names.
const SUFFIX: &str = ".scope";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "backend", rename_all = "kebab-case")]
pub enum Backend {
    File,
    /// The desktop's keyring.
    SecretService,
    Folder {
        path: PathBuf,
    },
    /// `config` names the identity that reads it, and holds only references to secrets.
    KeyVault {
        vault: String,
        config: Config,
    },
}

impl Backend {
    pub fn key_vault(vault: &str, config: Config) -> Result<Backend> {
        ensure!(
            config.literal_secrets().is_empty(),
            "put the secret that opens the vault in another scope, and give it here as {{{{secrets/SCOPE/KEY}}}}"
        );
        Ok(Backend::KeyVault { vault: key_vault::address(vault)?.into(), config })
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    #[serde(flatten)]
    backend: Backend,
}

#[derive(Clone, Debug, Serialize)]
pub struct Scope {
    pub name: String,
    #[serde(flatten)]
    pub backend: Backend,
}

/// All the scopes of one user. Every call blocks, and reads what is stored at that moment.
#[derive(Clone, Debug)]
pub struct Secrets {
    folder: PathBuf,
}

impl Secrets {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned() }
    }

    pub fn create_scope(&self, scope: &str, backend: Backend) -> Result<()> {
        ensure!(
            !self.has_scope(scope)?,
            "the scope {scope} already exists; add to it with `lakemount secrets put-secret`"
        );
        let folder = self.scope_folder(scope)?;
        // A backend that cannot be reached would otherwise show only at the first mount.
        self.keys_in(scope, &backend)?;
        let record = serde_json::to_vec(&Record { version: VERSION, backend })?;
        files::private_folder(&self.folder)
            .and_then(|()| files::private_folder(&folder))
            .and_then(|()| files::replace(&folder.join(RECORD), &record))
            .with_context(|| format!("cannot make {}", folder.display()))
    }

    pub fn has_scope(&self, scope: &str) -> Result<bool> {
        self.scope_folder(scope)?.join(RECORD).try_exists().with_context(|| self.unreadable())
    }

    pub fn delete_scope(&self, scope: &str) -> Result<()> {
        if self.backend(scope)? == Backend::SecretService {
            self.keys(scope)?.iter().try_for_each(|key| self.delete(scope, key))?;
        }
        Ok(fs::remove_dir_all(self.scope_folder(scope)?)?)
    }

    pub fn scopes(&self) -> Result<Vec<Scope>> {
        let mut scopes = Vec::new();
        for name in names_ending_in(&self.folder, SUFFIX).with_context(|| self.unreadable())? {
            if self.has_scope(&name)? {
                scopes.push(Scope { backend: self.backend(&name)?, name });
            }
        }
        Ok(scopes)
    }

    pub fn check_writable(&self, scope: &str) -> Result<()> {
        match self.backend(scope)? {
            Backend::File | Backend::SecretService => Ok(()),
            Backend::Folder { path } => bail!("the scope {scope} is read-only; change the files in {}", path.display()),
            Backend::KeyVault { vault, .. } => bail!("the scope {scope} is read-only; change its secrets in {vault}"),
        }
    }

    pub fn put(&self, scope: &str, key: &str, value: &[u8]) -> Result<()> {
        self.check_writable(scope)?;
        ensure!(!value.is_empty(), "the value is empty; pipe it in, or type it at the prompt");
        ensure!(value.len() <= MAX_VALUE, "the value is larger than the limit of {} KiB", MAX_VALUE >> 10);
        self.entry(scope, key)?.set_secret(value).map_err(|error| explain(error, scope, key))
    }

    pub fn get(&self, scope: &str, key: &str) -> Result<Vec<u8>> {
        self.entry(scope, key)?.get_secret().map_err(|error| explain(error, scope, key))
    }

    pub fn delete(&self, scope: &str, key: &str) -> Result<()> {
        self.check_writable(scope)?;
        self.entry(scope, key)?.delete_credential().map_err(|error| explain(error, scope, key))
    }

    pub fn keys(&self, scope: &str) -> Result<Vec<String>> {
        self.keys_in(scope, &self.backend(scope)?)
    }

    fn keys_in(&self, scope: &str, backend: &Backend) -> Result<Vec<String>> {
        let entries =
            Entry::search_in_store(&self.store(scope, backend)?, &HashMap::from([("service", &*service(scope)?)]))
                .map_err(|error| anyhow!("cannot list the scope {scope}: {}", cause(error)))?;
        let mut keys: Vec<String> = entries.iter().filter_map(|entry| Some(entry.get_specifiers()?.1)).collect();
        keys.sort();
        Ok(keys)
    }

    /// `text` with each reference replaced by its value. Values are not searched for more references.
    pub fn resolve(&self, text: &str) -> Result<String> {
        let (mut resolved, mut done) = (String::new(), 0);
        for (span, reference) in Reference::find(text)? {
            let value = files::text(self.get(&reference.scope, &reference.key)?)
                .with_context(|| format!("cannot use {reference}"))?;
            resolved.extend([&text[done..span.start], value.trim()]);
            done = span.end;
        }
        Ok(resolved + &text[done..])
    }

    pub fn resolver(&self) -> Resolver {
        let secrets = self.clone();
        Arc::new(move |value| secrets.resolve(value).map_err(|error| ErrorKind::Invalid.because(format!("{error:#}"))))
    }

    fn entry(&self, scope: &str, key: &str) -> Result<Entry> {
        Entry::new_in_store(&self.store(scope, &self.backend(scope)?)?, &service(scope)?, &checked_name("key", key)?)
            .map_err(|error| explain(error, scope, key))
    }

    fn store(&self, scope: &str, backend: &Backend) -> Result<Arc<CredentialStore>> {
        Ok(match backend {
            Backend::File => Arc::new(FileStore::new(self.scope_folder(scope)?)),
            Backend::SecretService => zbus_secret_service_keyring_store::Store::new().map_err(|error| {
                let needs = "which needs a desktop session and its DBUS_SESSION_BUS_ADDRESS";
                anyhow!("cannot reach the Secret Service for the scope {scope}, {needs}: {}", cause(error))
            })?,
            Backend::Folder { path } => Arc::new(ReadOnly(Arc::new(Folder(path.clone())))),
            Backend::KeyVault { vault, config } => {
                Arc::new(ReadOnly(Arc::new(KeyVault::open(vault, config, |value| self.resolve_without_vaults(value))?)))
            }
        })
    }

    /// Two vaults that open each other would never end.
    fn resolve_without_vaults(&self, text: &str) -> Result<String> {
        for (_, reference) in Reference::find(text)? {
            let is_in_vault = matches!(self.backend(&reference.scope)?, Backend::KeyVault { .. });
            ensure!(
                !is_in_vault,
                "{reference} opens a vault, so it cannot be in one; keep it in another kind of scope"
            );
        }
        self.resolve(text)
    }

    fn backend(&self, scope: &str) -> Result<Backend> {
        let path = self.scope_folder(scope)?.join(RECORD);
        let record = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!("the scope {scope} does not exist; make it with `lakemount secrets create-scope {scope}`")
            }
            record => record.with_context(|| self.unreadable())?,
        };
        match serde_json::from_slice(&record) {
            Ok(Record { version: VERSION, backend }) => Ok(backend),
            _ => bail!("{} is damaged, or from a newer release of lakemount", path.display()),
        }
    }

    fn scope_folder(&self, scope: &str) -> Result<PathBuf> {
        Ok(self.folder.join(checked_name("scope", scope)? + SUFFIX))
    }

    fn unreadable(&self) -> String {
        format!("cannot read the secrets in {}, which are open to their owner and root", self.folder.display())
    }
}

/// Names match in any case. A bad one is not repeated, since it may be a value in the wrong place.
pub fn checked_name(what: &str, name: &str) -> Result<String> {
    let legal = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    ensure!(
        (1..=MAX_NAME).contains(&name.len()) && name.chars().all(legal),
        "a {what} name has 1 to {MAX_NAME} letters, digits, dashes, underscores and dots"
    );
    Ok(name.to_ascii_lowercase())
}

/// Only the error's text is kept: its `Debug` form can hold the value.
fn explain(error: keyring_core::Error, scope: &str, key: &str) -> anyhow::Error {
    match error {
        keyring_core::Error::NoEntry => {
            anyhow!(
                "the secret {scope}/{key} does not exist; store it with `lakemount secrets put-secret {scope} {key}`"
            )
        }
        error => anyhow!("cannot use the secret {scope}/{key}: {}", cause(error)),
    }
}

fn cause(error: keyring_core::Error) -> String {
    match error {
        keyring_core::Error::PlatformFailure(cause) => cause.to_string(),
        error => error.to_string(),
    }
}

/// What sets a scope's secrets apart in a keyring that other programs use too.
fn service(scope: &str) -> Result<String> {
    Ok(format!("lakemount/{}", checked_name("scope", scope)?))
}

/// The sorted names in a folder that have the suffix, without it.
fn names_ending_in(folder: &Path, suffix: &str) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    if folder.try_exists()? {
        for entry in fs::read_dir(folder)? {
            names.extend(entry?.file_name().to_string_lossy().strip_suffix(suffix).map(str::to_owned));
        }
    }
    names.sort();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_resolve_inside_values_and_only_once() {
        let folder = tempfile::tempdir().unwrap();
        let secrets = Secrets::new(folder.path());
        secrets.create_scope("KV", Backend::File).unwrap();
        secrets.put("kv", "Tenant", b"contoso\r\n").unwrap();
        secrets.put("kv", "..", b"{{secrets/kv/tenant}}").unwrap();
        let resolved = secrets.resolve("https://host/{{secrets/kv/tenant}}/{{ secrets/KV/.. }}").unwrap();
        assert_eq!(resolved, "https://host/contoso/{{secrets/kv/tenant}}");
        assert_eq!(secrets.keys("kv").unwrap(), ["..", "tenant"]);
        assert!(secrets.resolve("{{secrets/kv/absent}}").unwrap_err().to_string().contains("put-secret kv absent"));
    }
}
