//! One request and its reply, in the caller's own task.
//!
//! hyper speaks the protocol, and has the connection for one exchange only. So a blob's bytes can be
//! read from the socket straight into their buffer, which a pooling client does not allow.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use http::{Request, Response, Version};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, Connection, Parts, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncReadExt;

use super::dial::Link;
use super::pool::Pool;
use super::{Fault, Stage};

/// Each piece of a blob's metadata is a header.
const MAX_HEADERS: usize = 1024;

pub type Payload = BoxBody<Bytes, Infallible>;

/// A connection while hyper has it.
struct Line {
    sender: SendRequest<Payload>,
    /// `None` once it has ended.
    connection: Option<Connection<TokioIo<Link>, Payload>>,
}

impl Line {
    async fn new(link: Link) -> Result<Line, Fault> {
        let handshake = Builder::new().max_headers(MAX_HEADERS).handshake(TokioIo::new(link));
        let (sender, connection) = handshake.await.map_err(broken)?;
        Ok(Line { sender, connection: Some(connection) })
    }

    /// The connection's own errors reach whoever waits for the reply.
    fn drive(&mut self, cx: &mut Context<'_>) {
        self.connection.take_if(|connection| connection.poll_without_shutdown(cx).is_ready());
    }

    /// The connection, and the bytes that hyper has read from it and not passed on.
    fn take_apart(&mut self) -> Option<(Link, Bytes)> {
        let Parts { io, read_buf, .. } = self.connection.take()?.into_parts();
        Some((io.into_inner(), read_buf))
    }
}

fn broken(error: impl std::error::Error) -> Fault {
    Stage::Exchange.caused_by(&error)
}

pub async fn send(pool: Arc<Pool>, request: Request<Payload>) -> Result<Response<Body>, Fault> {
    let mut line = Line::new(pool.take().await?).await?;
    let mut response = pin!(line.sender.send_request(request));
    let response = poll_fn(|cx| {
        line.drive(cx);
        response.as_mut().poll(cx)
    });
    let response = response.await.map_err(broken)?;
    let closes = |value: &http::HeaderValue| !value.as_bytes().eq_ignore_ascii_case(b"keep-alive");
    let stays_open =
        response.version() == Version::HTTP_11 && !response.headers().get_all("connection").iter().any(closes);
    Ok(response.map(|frames| Body { frames, line, pool, stays_open, early: Bytes::new(), bare: None }))
}

/// Sends a `CONNECT`, and gives the connection back once the proxy has agreed.
pub async fn open_tunnel(link: Link, request: Request<Payload>) -> Result<Link, Fault> {
    let (mut sender, connection) = Builder::new().handshake(TokioIo::new(link)).await.map_err(broken)?;
    let agreement = async {
        match sender.send_request(request).await.map_err(broken)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(Stage::Exchange.fault(format!("the proxy answered {status}"))),
        }
    };
    let (_, parts) = tokio::try_join!(agreement, async { connection.without_shutdown().await.map_err(broken) })?;
    Ok(parts.io.into_inner())
}

/// Dropping it at its end keeps the connection for another request, and before that closes it.
pub struct Body {
    frames: Incoming,
    line: Line,
    pool: Arc<Pool>,
    stays_open: bool,
    /// Bytes that have arrived, and that `read` has not yet given out.
    early: Bytes,
    /// The connection once it has been taken from hyper, and how much of the body it has yet to bring.
    bare: Option<(Link, u64)>,
}

impl Body {
    /// For the reply to a request that had no body, and instead of taking frames. Zero is the end.
    pub async fn read(&mut self, into: &mut [u8]) -> Result<usize, Fault> {
        while self.early.is_empty() {
            if let Some((link, left)) = &mut self.bare {
                let count = link.take(*left).read(into).await.map_err(broken)?;
                *left -= count as u64;
                let is_cut = count == 0 && *left > 0 && !into.is_empty();
                return if is_cut { Err(Stage::Exchange.fault("the reply ended early")) } else { Ok(count) };
            }
            let frame = match self.frames.frame().now_or_never() {
                Some(frame) => frame.map(|frame| frame.map_err(broken)),
                None if self.take_connection() => continue,
                None => self.frame().await,
            };
            let Some(frame) = frame else { return Ok(0) };
            self.early = frame?.into_data().unwrap_or_default();
        }
        let count = self.early.len().min(into.len());
        self.early.copy_to_slice(&mut into[..count]);
        Ok(count)
    }

    /// Only when hyper has no frame waiting, and the length is known so that nothing needs decoding.
    fn take_connection(&mut self) -> bool {
        let Some(left) = self.frames.size_hint().exact() else { return false };
        let Some((link, early)) = self.line.take_apart() else { return false };
        self.stays_open &= early.len() as u64 <= left;
        self.early = early.slice(..early.len().min(left as usize));
        self.bare = Some((link, left - self.early.len() as u64));
        true
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Fault;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        self.line.drive(cx);
        Pin::new(&mut self.frames).poll_frame(cx).map_err(broken)
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        let link = match self.bare.take() {
            Some((link, left)) => (left == 0 && self.stays_open).then_some(link),
            None if self.line.sender.is_ready() => {
                self.line.take_apart().filter(|(_, unasked)| unasked.is_empty()).map(|(link, _)| link)
            }
            None => None,
        };
        link.into_iter().for_each(|link| self.pool.put_back(link));
    }
}
