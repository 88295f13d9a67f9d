//! Copies that show nothing until they are whole. Azure's plain Copy Blob empties its target first.

use std::ops::Range;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;

use super::Azure;
use super::commit::{Draft, check_block_blob, check_online};
use super::request::{Failure, Origin, Request};
use super::upload::{BlockUpload, copy_time};
use crate::error::{ErrorKind, Result};
use crate::store::{Block, Change, Object, ObjectKind, Pinned, Store, Upload, cut};

/// The most that Copy Blob From URL takes.
const MAX_AT_ONCE: u64 = 256 << 20;
/// The size of a block, and how many are in flight: copied by the server, and passed through memory.
const ON_SERVER: (u64, usize) = (32 << 20, 32);
const THROUGH_HERE: (u64, usize) = (4 << 20, 4);

impl Azure {
    pub(super) async fn copy_blob(&self, source: Pinned<'_>, change: Change<'_>) -> Result<Object> {
        self.check_key(change.key)?;
        if source.object.kind == ObjectKind::Folder {
            return self.make_folder(change).await;
        }
        check_block_blob(source)?;
        check_online(source.key, &source.object.details)?;
        change.replaced().map_or(Ok(()), check_block_blob)?;
        let began = Instant::now();
        let hidden = match self.hidden_name(change.key, Some(source)).await {
            Ok(hidden) => hidden,
            Err(error) => return self.settle(of_source(error.into()), &change, began).await,
        };
        let size = source.object.size;
        // A copy in one request cannot set content headers.
        if size <= MAX_AT_ONCE && change.details.headers == source.object.details.headers {
            let request = Request::blob(Method::PUT, hidden.as_deref().unwrap_or(change.key));
            let mut request =
                request.fixed("x-ms-requires-sync", "true").etag("x-ms-source-if-match", source.object)?;
            (request.source, request.work) = (Some(Origin::Copy(source.key)), copy_time(size));
            match self.publish(Draft { request, size, heir_of: Some(source), hidden: hidden.as_deref() }, change).await
            {
                Err(error) if matches!(error.kind, ErrorKind::Unsupported | ErrorKind::BlocksLost) => {
                    tracing::debug!("copying in blocks: {error}")
                }
                outcome => return outcome,
            }
        }
        let upload = BlockUpload::new(self, change.key, hidden);
        let properties = Request::blob(Method::HEAD, source.key).expecting(Some(source.object))?;
        let staged = async { Ok((self.client.send(&properties).await?, self.stage_all(&upload, source).await?)) };
        match staged.await {
            Ok((reply, blocks)) => upload.commit_as(&blocks, change, Some(source), reply.header("content-md5")).await,
            Err(failure) => self.settle(of_source(failure), &change, began).await,
        }
    }

    async fn stage_all(&self, upload: &BlockUpload, source: Pinned<'_>) -> Result<Vec<Block>> {
        let size = source.object.size;
        let copied = stream::iter(cut(size, ON_SERVER.0)).map(|range| upload.stage_copy(source, range));
        match copied.buffered(ON_SERVER.1).try_collect().await {
            Err(error) if error.kind == ErrorKind::Unsupported => {
                tracing::debug!("copying through this machine: {error}")
            }
            outcome => return outcome,
        }
        let relay = |range: Range<u64>| async move {
            let mut data = vec![0; (range.end - range.start) as usize];
            self.read(source, range.start, &mut data).await?;
            upload.stage(data.into()).await
        };
        stream::iter(cut(size, THROUGH_HERE.0)).map(relay).buffered(THROUGH_HERE.1).try_collect().await
    }
}

/// Marks a failure as being about the source, so that it is not taken for a name in use.
fn of_source(failure: Failure) -> Failure {
    Failure { code: "SourceConditionNotMet".to_owned(), ..failure }
}
