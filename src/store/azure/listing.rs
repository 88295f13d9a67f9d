//! List Blobs.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use http::Method;
use percent_encoding::percent_decode_str;

use super::Azure;
use super::properties::{Stamp, Traits, parse_time};
use super::request::{Request, Target, garbled};
use crate::error::{ErrorKind, Result};
use crate::store::counters::Billed;
use crate::store::xml::{Tag, Tags, unescape};
use crate::store::{Details, ListRequest, Listed, Object, ObjectKind, Page};

const MAX_PAGE: usize = 5000;
/// The first version in which a flat account takes `startFrom`.
const SEEKING_VERSION: &str = "2026-02-06";
/// What gathering a full page may take.
const GATHERING: Duration = Duration::from_secs(4);

pub(super) fn request<'a>(prefix: &'a str, recursive: bool, include: &'static str) -> Request<'a> {
    let mut request = Request { billed: Billed::List, ..Request::new(Method::GET, Target::Container) };
    request.query = vec![("restype", "container"), ("comp", "list"), ("include", include)];
    request.query.extend((!prefix.is_empty()).then_some(("prefix", prefix)));
    request.query.extend((!recursive).then_some(("delimiter", "/")));
    request
}

impl Azure {
    pub(super) async fn list_page(&self, asked: &ListRequest) -> Result<Page> {
        let root = &self.client.address.prefix;
        let prefix = format!("{root}{}", asked.prefix);
        let include = if self.real_permissions { "metadata,permissions" } else { "metadata" };
        let limit = asked.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE).to_string();
        let mut plain =
            Request { work: GATHERING, ..request(&prefix, asked.recursive, include) }.query("maxresults", &limit);
        plain.query.extend(asked.marker.as_deref().map(|marker| ("marker", marker)));

        let start = asked.start_from.as_ref().filter(|_| self.seeks.load(Ordering::Relaxed));
        let start_name = start.map(|start| format!("{root}{start}"));
        let seeking = start_name
            .as_ref()
            .map(|name| plain.clone().query("startFrom", name).fixed("x-ms-version", SEEKING_VERSION));
        let reply = match self.client.send(seeking.as_ref().unwrap_or(&plain)).await {
            Err(failure) if failure.status == 400 && seeking.is_some() => {
                let reply = self.client.send(&plain).await?;
                self.seeks.store(false, Ordering::Relaxed);
                reply
            }
            // A hierarchical account may say so, where a flat one lists nothing.
            Err(failure) if matches!(failure.code.as_str(), "PathNotFound" | "BlobNotFound") => {
                return Ok(Page::default());
            }
            outcome => outcome?,
        };
        let mut page = parse(reply.text()?, root, self.hierarchical, self.real_permissions)?;
        if self.hierarchical {
            page.entries.retain(|entry| !super::access::is_in_transit(entry));
            // Seeking is only safe in byte order, whether or not a folder sorts as if it ended in a slash.
            let is_in_order = |a: &Listed, b: &Listed| a.key <= b.key || a.key.starts_with(&b.key);
            if !asked.recursive && !page.entries.is_sorted_by(is_in_order) {
                self.seeks.store(false, Ordering::Relaxed);
            }
        } else if !page.entries.is_sorted_by(|a, b| a.key <= b.key) {
            page.entries.sort_by(|a, b| a.key.cmp(&b.key));
        }
        if let (Some(start), Some(first)) = (start, page.entries.first())
            && first.key < *start
            && !start.starts_with(&first.key)
        {
            self.seeks.store(false, Ordering::Relaxed);
        }
        if page.next.is_some() && page.next == asked.marker && !page.entries.is_empty() {
            return Err(ErrorKind::Other.because(format!("the service's listing of {prefix:?} does not advance")));
        }
        Ok(page)
    }
}

/// The entry being read, and what its neighbour had.
#[derive(Default)]
struct Entry<'a> {
    name: String,
    stamp: Stamp<'a>,
    traits: Traits<'a>,
    last_traits: Traits<'a>,
    last_details: Arc<Details>,
    last_time: Option<(&'a str, SystemTime)>,
}

fn parse(document: &str, root: &str, hierarchical: bool, real_permissions: bool) -> Result<Page> {
    let (mut page, mut entry, mut tags) = (Page::default(), Entry::default(), Tags::new(document));
    while let Some(tag) = tags.next() {
        match tag {
            Tag::Open { name: "Name", attributes, text, .. } => {
                entry.name = match attributes.contains("true") {
                    true => percent_decode_str(&unescape(text)).decode_utf8_lossy().into_owned(),
                    false => unescape(text).into_owned(),
                };
            }
            Tag::Open { name: "Metadata", is_leaf: false, .. } => entry.read_metadata(&mut tags),
            Tag::Open { name: "Permissions", text, .. } if real_permissions => entry.traits.permissions = text,
            Tag::Open { name: "NextMarker", text, .. } => page.next = (!text.is_empty()).then(|| unescape(text).into()),
            Tag::Open { name, text, .. } => entry.set(name, text),
            Tag::Close(element @ ("Blob" | "BlobPrefix")) => {
                let mut key = std::mem::take(&mut entry.name);
                let is_prefix = element == "BlobPrefix";
                if is_prefix {
                    entry.stamp.resource_type = "directory";
                }
                let object = (hierarchical || !is_prefix).then_some(entry.finish()?);
                if hierarchical && key.ends_with('/') && object.as_ref().is_some_and(|o| o.kind == ObjectKind::Folder) {
                    key.pop();
                }
                // The mounted folder's own marker has no key.
                if key.len() > root.len() && key.starts_with(root) {
                    key.drain(..root.len());
                    page.entries.push(Listed { key, object });
                }
            }
            Tag::Close("EnumerationResults") => return Ok(page),
            Tag::Close(_) => {}
        }
    }
    Err(garbled("is not a whole listing"))
}

impl<'a> Entry<'a> {
    fn set(&mut self, name: &str, text: &'a str) {
        match name {
            "Etag" => self.stamp.etag = text,
            "Content-Length" => self.stamp.size = text,
            "Last-Modified" => self.stamp.modified = text,
            "BlobType" => self.stamp.blob_type = text,
            "ResourceType" => self.stamp.resource_type = text,
            "Content-Type" => self.traits.headers[0] = text,
            "Content-Encoding" => self.traits.headers[1] = text,
            "Content-Language" => self.traits.headers[2] = text,
            "Content-Disposition" => self.traits.headers[3] = text,
            "Cache-Control" => self.traits.headers[4] = text,
            "AccessTier" => self.traits.tier = text,
            "AccessTierInferred" => self.traits.is_tier_inferred = text == "true",
            "TagCount" => self.traits.has_tags = !matches!(text, "" | "0"),
            _ => {}
        }
    }

    /// Users name these elements, so one may be called `Name`, `Blob` or `Metadata`.
    fn read_metadata(&mut self, tags: &mut Tags<'a>) {
        while let Some(Tag::Open { name, text, .. }) = tags.next() {
            // The service lists a name that breaks its own rules this way, without a value.
            if name != "x-ms-invalid-name" {
                self.traits.add_metadata(name, text, &mut self.stamp);
            }
        }
    }

    fn finish(&mut self) -> Result<Object> {
        let stamp = std::mem::take(&mut self.stamp);
        if self.traits != self.last_traits {
            self.last_details = self.traits.details(unescape);
            std::mem::swap(&mut self.traits, &mut self.last_traits);
        }
        let mut metadata = std::mem::take(&mut self.traits.metadata);
        metadata.clear();
        self.traits = Traits { metadata, ..Traits::default() };
        self.last_time.take_if(|(text, _)| *text != stamp.modified);
        let (_, modified) = *self.last_time.get_or_insert_with(|| (stamp.modified, parse_time(stamp.modified)));
        stamp.object(modified, self.last_details.clone())
    }
}

#[cfg(test)]
mod tests;
