//! Finding the blobs that no path leads to.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{Chain, Outcome};
use crate::store::{ListRequest, Listed, ObjectKind, Store};
use crate::vfs::{NAME_MAX, can_show};

#[derive(Serialize, Deserialize)]
pub struct Hidden {
    pub name: String,
    pub reason: String,
}

/// Looks through up to `most` names beneath a folder, and returns the first page of them.
pub async fn examine(chain: &mut Chain, store: &dyn Store, prefix: &str, most: usize) -> Vec<Listed> {
    let mut request = ListRequest { prefix: prefix.into(), recursive: true, ..ListRequest::default() };
    let (mut first, mut seen, mut is_whole) = (Vec::new(), 0, false);
    // A file sorts before all that is beneath a folder of its name.
    let mut files = HashSet::<u64>::new();
    let hash = |key: &str| twox_hash::XxHash3_64::oneshot(key.as_bytes());
    while seen < most && !is_whole {
        request.limit = Some(most - seen);
        let page = match store.list(&request).await {
            Ok(page) => page,
            Err(error) => {
                chain.note("names", Outcome::Warning, format!("cannot look through them: {error}"));
                return first;
            }
        };
        for Listed { key, object } in &page.entries {
            let folders = key.match_indices('/').map(|(end, _)| &key[..end]);
            for file in folders.filter(|folder| files.remove(&hash(folder))) {
                chain.hidden.push(Hidden { name: file.into(), reason: "a folder has the same name".into() });
            }
            match obstacle(store, key) {
                Some(reason) => chain.hidden.push(Hidden { name: key.clone(), reason }),
                None if object.as_ref().is_none_or(|object| object.kind == ObjectKind::Folder) => {}
                None if key.ends_with('/') && object.as_ref().is_some_and(|object| object.size > 0) => {
                    chain.hidden.push(Hidden { name: key.clone(), reason: "it ends in a slash, as folders do".into() });
                }
                None => _ = files.insert(hash(key)),
            }
        }
        (seen, is_whole, request.marker) = (seen + page.entries.len(), page.next.is_none(), page.next);
        if first.is_empty() {
            first = page.entries;
        }
    }
    let among = if is_whole { format!("all {seen}") } else { format!("the first {seen} (--names looks further)") };
    match chain.hidden.len() {
        0 => chain.note("names", Outcome::Ok, format!("{among} can be shown")),
        count => {
            let detail = format!("{count} of {among} cannot be shown; rename them with another tool, such as azcopy");
            chain.note("names", Outcome::Warning, detail);
        }
    }
    first
}

fn obstacle(store: &dyn Store, key: &str) -> Option<String> {
    let key = key.strip_suffix('/').unwrap_or(key);
    let ends = key.match_indices('/').map(|(end, _)| end).chain([key.len()]);
    let (end, name) = ends.zip(key.split('/')).find(|(end, name)| !can_show(store, &key[..*end], name))?;
    Some(match store.check_key(&key[..end]) {
        _ if name.len() > NAME_MAX => format!("a part of it is longer than {NAME_MAX} bytes"),
        Err(error) if !matches!(name, "" | "." | "..") => error.message,
        _ => "a part of it is empty, `.` or `..`".into(),
    })
}
