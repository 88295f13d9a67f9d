//! Opening a connection to an origin: TCP, a proxy's tunnel if one is set, and TLS.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use http::uri::Scheme;
use http::{HeaderValue, Request, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tower_service::Service;
use url::Url;

use super::{Fault, Stage, exchange, is_link_local, is_loopback};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Keeps an idle connection alive in a NAT's table.
const KEEPALIVE: Duration = Duration::from_secs(15);
/// After this long with nothing acknowledged, the kernel gives up a connection and the bytes that are queued on it.
const DEAD_AFTER: Duration = Duration::from_secs(30);
/// rustls by itself reads 4 KiB at a time.
const TLS_READ: usize = 64 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + Sync {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Stream for T {}

pub type Link = Box<dyn Stream>;

/// Built on first use, as reading the system's CAs takes a while.
static TLS: LazyLock<Result<TlsConnector, rustls::Error>> = LazyLock::new(|| {
    // ring needs no CMake to build.
    #[allow(deprecated)]
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let mut config = builder.with_safe_default_protocol_versions()?.with_platform_verifier()?.with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
});

pub struct Route {
    origin: Uri,
    proxy: Option<Intercept>,
}

impl Route {
    /// This machine and its metadata service are never reached through a proxy.
    pub fn to(origin: Uri) -> Route {
        let is_nearby = Url::parse(&origin.to_string()).is_ok_and(|url| is_loopback(&url) || is_link_local(&url));
        Route { proxy: Matcher::from_env().intercept(&origin).filter(|_| !is_nearby), origin }
    }

    /// A proxy takes plain requests as they are, with their whole address. For others it makes a tunnel.
    pub fn relay(&self) -> Option<&Intercept> {
        self.proxy.as_ref().filter(|_| !is_tls(&self.origin))
    }

    pub async fn dial(&self) -> Result<Link, Fault> {
        let dial = async {
            let Some(proxy) = &self.proxy else { return connect(&self.origin).await };
            let link = connect(proxy.uri()).await?;
            match is_tls(&self.origin) {
                true => secure(tunnel(link, &self.origin, proxy.basic_auth()).await?, &self.origin).await,
                false => Ok(link),
            }
        };
        timeout(CONNECT_TIMEOUT, dial).await.unwrap_or_else(|_| Err(Stage::Connection.fault("no answer")))
    }
}

fn is_tls(address: &Uri) -> bool {
    address.scheme() == Some(&Scheme::HTTPS)
}

async fn connect(address: &Uri) -> Result<Link, Fault> {
    if !is_tls(address) && address.scheme() != Some(&Scheme::HTTP) {
        return Err(Stage::Connection.fault("only a proxy that speaks HTTP can be used"));
    }
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_keepalive(Some(KEEPALIVE));
    connector.set_keepalive_interval(Some(KEEPALIVE));
    connector.set_tcp_user_timeout(Some(DEAD_AFTER));
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let link = connector.call(address.clone()).await.map_err(|error| {
        // The connector names its step only in words.
        if error.to_string().starts_with("dns") { Stage::Dns } else { Stage::Connection }.caused_by(&error)
    })?;
    let link = Box::new(link.into_inner());
    if is_tls(address) { secure(link, address).await } else { Ok(link) }
}

async fn tunnel(link: Link, origin: &Uri, authorization: Option<&HeaderValue>) -> Result<Link, Fault> {
    let target = format!("{}:{}", origin.host().unwrap_or_default(), origin.port_u16().unwrap_or(443));
    let mut request = Request::connect(&target).header("host", &target);
    if let Some(authorization) = authorization {
        request = request.header("proxy-authorization", authorization);
    }
    let request = request.body(Default::default()).map_err(|error| Stage::Connection.caused_by(&error))?;
    exchange::open_tunnel(link, request).await.map_err(|fault| Stage::Connection.fault(fault.cause))
}

async fn secure(link: Link, address: &Uri) -> Result<Link, Fault> {
    let connector = TLS.as_ref().map_err(|error| {
        Stage::Tls.fault(format!("no certificate can be checked: {error}; install ca-certificates"))
    })?;
    let host = address.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let name = ServerName::try_from(host).map_err(|error| Stage::Tls.caused_by(&error))?;
    let link = connector.connect(name, BufReader::with_capacity(TLS_READ, link)).await.map_err(|error| {
        let is_of_tls = error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
        if is_of_tls { Stage::Tls } else { Stage::Connection }.caused_by(&error)
    })?;
    Ok(Box::new(link))
}
