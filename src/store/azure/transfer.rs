//! One attempt on the wire. It may take any time while bytes move, and ends when they stop.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::time::timeout;

use super::request::{Reply, garbled};
use crate::error::Error;
use crate::host::apart;
use crate::net::{Account, Body, Fault, Http, Setback, Stage, payload};

use crate::store::Arrivals;

/// A larger body is handed over in frames of this size, so that its progress can be seen.
const FRAME: usize = 256 << 10;
/// How many stall limits an upload may sit in the socket's buffer while others use the link.
const CROWDED_ROUNDS: u32 = 8;
/// Several times the largest page of a listing.
const MAX_REPLY: usize = 256 << 20;

/// Where the body of a successful reply goes.
pub(super) enum Sink<'a> {
    Whole,
    /// A further attempt asks only for what has not been filled.
    Range {
        offset: u64,
        into: &'a mut [u8],
        filled: usize,
        arrived: Arrivals<'a>,
    },
}

pub(super) enum Trouble {
    Refused(StatusCode, Box<Reply>),
    Lost { setback: Setback, cause: String, was_sent: bool },
    Fatal(Error),
}

impl Sink<'_> {
    pub fn missing(&self) -> usize {
        if let Sink::Range { into, filled, .. } = self { into.len() - filled } else { 0 }
    }

    pub fn name_range(&self, headers: &mut HeaderMap) {
        if let Some(range) = self.range() {
            headers.insert("x-ms-range", HeaderValue::try_from(format!("bytes={range}")).expect("digits are ASCII"));
        }
    }

    fn range(&self) -> Option<String> {
        let Sink::Range { offset, into, filled, .. } = self else { return None };
        Some(format!("{}-{}", offset + *filled as u64, offset + into.len() as u64 - 1))
    }
}

pub(super) async fn exchange(
    http: &Http,
    request: Request<Bytes>,
    sink: &mut Sink<'_>,
    account: &Arc<Account>,
    stall_limit: Duration,
) -> Result<Reply, Trouble> {
    let response = match request.body().len() > FRAME {
        true => upload(http, request, account, stall_limit).await?,
        false => within(stall_limit, http.send(request.map(payload))).await?,
    };
    let (head, mut body) = response.into_parts();
    let mut reply = Reply { headers: head.headers, body: Vec::new() };
    if !head.status.is_success() {
        // The headers of a refusal say enough, even if its body is cut.
        let _ = receive_whole(&mut body, &mut reply.body, stall_limit).await;
        return Err(Trouble::Refused(head.status, Box::new(reply)));
    }
    // A proxy that ignores the range would pass off the start of the blob as its middle.
    let sent = reply.header("content-range").and_then(|range| range.strip_prefix("bytes ")?.split('/').next());
    if sink.range().is_some_and(|wanted| sent != Some(&wanted)) {
        return Err(Trouble::Fatal(garbled("does not hold the range that was asked for")));
    }
    let Sink::Range { into, filled, arrived, .. } = sink else {
        return receive_whole(&mut body, &mut reply.body, stall_limit).await.map(|()| reply);
    };
    while *filled < into.len() {
        let count = within(stall_limit, body.read(&mut into[*filled..])).await?;
        if count == 0 {
            return Err(lost(Setback::Broken, "the reply ended early"));
        }
        *filled += count;
        arrived(&into[..*filled]);
    }
    match within(stall_limit, body.read(&mut [0])).await {
        Ok(1) => Err(Trouble::Fatal(garbled("is too long"))),
        _ => Ok(reply),
    }
}

async fn receive_whole(body: &mut Body, into: &mut Vec<u8>, stall_limit: Duration) -> Result<(), Trouble> {
    while let Some(frame) = within(stall_limit, body.frame().map(Option::transpose)).await? {
        if into.len() > MAX_REPLY {
            return Err(Trouble::Fatal(garbled("is too long")));
        }
        into.extend_from_slice(&frame.into_data().unwrap_or_default());
    }
    Ok(())
}

async fn within<T>(stall_limit: Duration, step: impl Future<Output = Result<T, Fault>>) -> Result<T, Trouble> {
    timeout(stall_limit, step).await.map_err(|_| stalled())?.map_err(broken)
}

async fn upload(
    http: &Http,
    request: Request<Bytes>,
    account: &Arc<Account>,
    stall_limit: Duration,
) -> Result<Response<Body>, Trouble> {
    let frames = Arc::new(AtomicU64::new(0));
    let watch = |rest| Watched { rest, frames: frames.clone(), account: account.clone() }.boxed();
    let (http, request) = (http.clone(), request.map(watch));
    // One task often sends many blocks, and could not encrypt them all.
    let mut response = pin!(apart(async move { http.send(request).await }));
    let pulse = || (frames.load(Ordering::Relaxed), account.upload_pulse.load(Ordering::Relaxed));
    // Looks several times per limit, so that the first rush into the socket's buffer earns little.
    let (tick, mut seen, mut silent, mut waiting) = (stall_limit / 4, pulse(), 0, 0);
    while silent < 4 && waiting < 4 * CROWDED_ROUNDS {
        if let Ok(response) = timeout(tick, &mut response).await {
            return response.map_err(broken);
        }
        let now = pulse();
        waiting = if now.0 == seen.0 { waiting + 1 } else { 0 };
        silent = if now == seen { silent + 1 } else { 0 };
        seen = now;
    }
    Err(stalled())
}

struct Watched {
    rest: Bytes,
    frames: Arc<AtomicU64>,
    account: Arc<Account>,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.frames.fetch_add(1, Ordering::Relaxed);
        self.account.upload_pulse.fetch_add(1, Ordering::Relaxed);
        let len = self.rest.len().min(FRAME);
        Poll::Ready((len > 0).then(|| Ok(Frame::data(self.rest.split_to(len)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.rest.len() as u64)
    }
}

fn lost(setback: Setback, cause: &str) -> Trouble {
    Trouble::Lost { setback, cause: cause.to_owned(), was_sent: true }
}

fn stalled() -> Trouble {
    lost(Setback::Stalled, "no answer")
}

fn broken(Fault { stage, cause }: Fault) -> Trouble {
    Trouble::Lost { setback: Setback::Broken, was_sent: stage == Stage::Exchange, cause }
}
