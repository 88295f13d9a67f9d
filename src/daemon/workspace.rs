//! A workspace's table: one blob, replaced conditionally, with a last good copy on each host.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use super::live::Proved;
use super::mounts::Mounts;
use super::tree::USUAL_FOLDERS;
use crate::error::{self, ErrorKind};
use crate::files;
use crate::store::{Change, Object, Pinned, Store, random_id};
use crate::table::{self, Plan, Spec, Tables};

/// It lies beside the DBFS root's folder, and so cannot be reached through it.
const TABLE: &str = "mounts.toml";

pub struct Workspace {
    copy: PathBuf,
    link: parking_lot::Mutex<Option<(Spec, Proved)>>,
    /// Held to write the copy, which must never go back to an older version.
    latest: Mutex<Option<Fetched>>,
}

#[derive(Clone)]
pub struct Fetched {
    pub text: String,
    /// It differs from the copy that this host had.
    pub is_news: bool,
    object: Object,
    store: Arc<dyn Store>,
}

impl Workspace {
    pub fn new(copy: PathBuf) -> Self {
        Self { copy, link: Default::default(), latest: Mutex::default() }
    }

    async fn store(&self, mounts: &Mounts, plan: &Plan) -> Result<Option<Arc<dyn Store>>> {
        let Some(spec) = plan.workspace().map(|entry| plan.spec(entry)).transpose()? else { return Ok(None) };
        let known = self.link.lock().clone().filter(|(known, _)| *known == spec);
        let proved = match known {
            Some((_, proved)) => proved.connection.reload().await.map(|_| proved)?,
            None => mounts.connect(&spec).await?,
        };
        *self.link.lock() = Some((spec, proved.clone()));
        Ok(Some(proved.connection.store))
    }

    /// The table as it is now, which becomes the last good copy. `None` outside a workspace.
    pub async fn fetch(&self, mounts: &Mounts, plan: &Plan) -> Result<Option<Fetched>> {
        let Some(store) = self.store(mounts, plan).await? else { return Ok(None) };
        let mut latest = self.latest.lock().await;
        let (text, object) = loop {
            let object = store.stat(TABLE).await?;
            let object = object
                .with_context(|| format!("{}{TABLE} is gone; restore it, or leave the workspace", store.identity()))?;
            if let Some(known) = latest
                .as_ref()
                .filter(|known| Arc::ptr_eq(&known.store, &store) && known.object.version == object.version)
            {
                return Ok(Some(Fetched { is_news: false, ..known.clone() }));
            }
            ensure!(
                object.size <= table::MAX_BYTES as u64,
                "the workspace's table is larger than {} MiB",
                table::MAX_BYTES >> 20
            );
            let mut bytes = vec![0; object.size as usize];
            ensure!(!bytes.is_empty(), "the workspace's table is an empty file; restore it");
            match store.read(Pinned { key: TABLE, object: &object }, 0, &mut bytes).await {
                Err(error) if error.kind == ErrorKind::Changed => {}
                read => {
                    break (read.map(|()| files::text(bytes))?.context("cannot read the workspace's table")?, object);
                }
            }
        };
        Tables::check_shared(&text)?;
        let fetched = Fetched { is_news: self.keep(&text)?, text, object, store };
        Ok(Some(latest.insert(fetched).clone()))
    }

    /// False if another host got there first.
    pub async fn replace(&self, old: &Fetched, text: &str) -> Result<bool> {
        let mut latest = self.latest.lock().await;
        let Some(object) = put(&*old.store, Some(&old.object), text).await? else { return Ok(false) };
        // The change is made whether or not the copy can be written, and the next fetch tries again.
        *latest = self.keep(text).is_ok().then(|| Fetched { text: text.into(), object, ..old.clone() });
        Ok(true)
    }

    /// The first host to join makes the table and the usual folders.
    pub async fn create_if_missing(&self, mounts: &Mounts, plan: &Plan) -> Result<()> {
        let store = self.store(mounts, plan).await?.context("no workspace")?;
        if store.stat(TABLE).await?.is_none() {
            for name in USUAL_FOLDERS {
                let (key, details) = (format!("dbfs/{name}"), Arc::default());
                let change = Change { key: &key, replaces: None, details: &details, id: random_id() };
                unless_overtaken(store.create_folder(change).await)?;
            }
            put(&*store, None, table::EMPTY).await?;
        }
        self.fetch(mounts, plan).await.map(drop)
    }

    pub async fn forget(&self) {
        *self.latest.lock().await = None;
        *self.link.lock() = None;
        let _ = std::fs::remove_file(&self.copy);
    }

    /// Says whether the copy had to change.
    fn keep(&self, text: &str) -> Result<bool> {
        let differs = std::fs::read(&self.copy).ok().is_none_or(|old| old != text.as_bytes());
        if differs {
            block_in_place(|| files::replace(&self.copy, text.as_bytes()))
                .with_context(|| format!("cannot write {}", self.copy.display()))?;
        }
        Ok(differs)
    }
}

async fn put(store: &dyn Store, replaces: Option<&Object>, text: &str) -> Result<Option<Object>> {
    let details = replaces.map(|old| old.details.clone()).unwrap_or_default();
    let change = Change { key: TABLE, replaces, details: &details, id: random_id() };
    unless_overtaken(store.put(change, text.to_owned().into()).await)
}

fn unless_overtaken(result: error::Result<Object>) -> Result<Option<Object>> {
    match result {
        Err(error) if matches!(error.kind, ErrorKind::Changed | ErrorKind::AlreadyExists) => Ok(None),
        result => result.map(Some).context("cannot write to the workspace"),
    }
}
