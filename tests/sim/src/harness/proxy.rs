//! A loopback proxy between one daemon and the API server. It records the daemon's requests, can
//! cut the daemon off, and adds no credentials of its own.

use std::sync::Arc;

use anyhow::Result;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use http::{Method, StatusCode, header};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::tripwire::Tripwire;
use crate::control_plane::Access;

/// One request from a daemon to the API server.
#[derive(Clone, Debug)]
pub struct KubeRequest {
    pub time: Timestamp,
    pub method: Method,
    /// Without the query.
    pub path: String,
    pub status: u16,
    /// The API server's warnings, such as a field that it dropped.
    pub warnings: Vec<String>,
}

impl KubeRequest {
    /// Whether it asks for a change other than to the leader's lease.
    pub fn is_write(&self) -> bool {
        self.method != Method::GET
            && !self.path.contains("/leases")
            && !self.path.ends_with("accessreviews")
    }
}

pub(super) struct Proxy {
    pub url: String,
    shared: Arc<Shared>,
    _server: AbortOnDropHandle<()>,
}

struct Shared {
    upstream: String,
    http: reqwest::Client,
    log: Arc<Mutex<Vec<KubeRequest>>>,
    tripwire: Arc<Tripwire>,
    connected: watch::Sender<bool>,
    /// The resource whose watch gets no news for now.
    lagging: watch::Sender<Option<&'static str>>,
}

impl Proxy {
    pub async fn start(
        access: &Access,
        log: Arc<Mutex<Vec<KubeRequest>>>,
        tripwire: Arc<Tripwire>,
    ) -> Result<Self> {
        let roots = [reqwest::Certificate::from_pem(access.ca.as_bytes())?];
        let http = reqwest::Client::builder()
            .no_proxy()
            .http1_only()
            .tls_certs_only(roots)
            .build()?;
        let connected = watch::Sender::new(true);
        let shared = Arc::new(Shared {
            upstream: access.server.clone(),
            http,
            log,
            tripwire,
            connected,
            lagging: watch::Sender::new(None),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let router = axum::Router::new()
            .fallback(forward)
            .with_state(shared.clone());
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |stream| drop(stream.set_nodelay(true)));
        let server = tokio::spawn(async move { drop(axum::serve(listener, router).await) });
        Ok(Self {
            url,
            shared,
            _server: AbortOnDropHandle::new(server),
        })
    }

    /// While disconnected, requests and watches hang, as they do when packets are dropped.
    pub fn set_connected(&self, connected: bool) {
        self.shared.connected.send_replace(connected);
    }

    pub fn set_lagging(&self, plural: Option<&'static str>) {
        self.shared.lagging.send_replace(plural);
    }
}

impl Shared {
    async fn await_connection(&self) {
        let _ = self
            .connected
            .subscribe()
            .wait_for(|connected| *connected)
            .await;
    }
}

async fn forward(State(shared): State<Arc<Shared>>, request: Request) -> Response {
    if !*shared.connected.borrow() {
        shared.await_connection().await;
        return StatusCode::GATEWAY_TIMEOUT.into_response();
    }
    // On a task of its own, so that a write is recorded even if its sender dies meanwhile.
    match tokio::spawn(relay(shared, request)).await {
        Ok(Ok(response)) => response,
        _ => StatusCode::BAD_GATEWAY.into_response(),
    }
}

async fn relay(shared: Arc<Shared>, request: Request) -> Result<Response> {
    let time = Timestamp::now();
    let (mut parts, body) = request.into_parts();
    parts.headers.remove(header::HOST);
    let target = format!(
        "{}{}",
        shared.upstream,
        parts.uri.path_and_query().map_or("/", |path| path.as_str())
    );
    let is_watch = parts
        .uri
        .query()
        .is_some_and(|query| query.contains("watch=true"));
    let watched = parts
        .uri
        .path()
        .rsplit('/')
        .next()
        .filter(|_| is_watch)
        .map(str::to_owned);
    let outgoing = shared
        .http
        .request(parts.method.clone(), target)
        .headers(parts.headers);
    let reply = outgoing
        .body(to_bytes(body, usize::MAX).await?)
        .send()
        .await?;

    let warnings = reply.headers().get_all(header::WARNING).iter();
    let record = KubeRequest {
        time,
        method: parts.method,
        path: parts.uri.path().to_owned(),
        status: reply.status().as_u16(),
        warnings: warnings
            .map(|warning| String::from_utf8_lossy(warning.as_bytes()).into_owned())
            .collect(),
    };
    if record.is_write() {
        shared
            .tripwire
            .count(|| format!("{} {}", record.method, record.path));
    }
    shared.log.lock().push(record);

    let (status, mut headers) = (reply.status(), reply.headers().clone());
    headers.remove(header::TRANSFER_ENCODING);
    let chunks = reply.bytes_stream().then(move |chunk| {
        let (shared, watched) = (shared.clone(), watched.clone());
        async move {
            shared.await_connection().await;
            let mut lagging = shared.lagging.subscribe();
            _ = lagging
                .wait_for(|it| it.is_none() || *it != watched.as_deref())
                .await;
            chunk
        }
    });
    Ok((status, headers, Body::from_stream(chunks)).into_response())
}
