//! HTTP on the loopback address.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, RawQuery, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use serde_json::{Value as Json, json};

use crate::collection::{Collections, Launcher};
use crate::guard::{self, Guard};
use crate::library::Library;
use crate::question::Question;
use crate::{answers, assets};

const NO_TOKEN: &str =
    "This address lacks the token, or has an old one.\nOpen the whole address that `farprof view` printed.\n";

struct App {
    guard: Guard,
    library: Library,
    collections: Option<Collections>,
}

pub struct Server {
    listener: TcpListener,
    origin: String,
    app: Arc<App>,
}

impl Server {
    /// Port zero is any free one. Only with a `launcher` can the page run commands.
    pub fn bind(port: u16, results: Vec<Vec<PathBuf>>, launcher: Option<Launcher>) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        listener.set_nonblocking(true)?;
        let app = App {
            guard: Guard::new()?,
            library: Library::new(results),
            collections: launcher.map(Collections::new),
        };
        Ok(Self { origin: format!("http://{}", listener.local_addr()?), listener, app: Arc::new(app) })
    }

    pub fn url(&self) -> String {
        format!("{}/?token={}", self.origin, self.app.guard.token)
    }

    /// Leads to [`Self::url`], the first time that it is opened.
    pub fn single_use_url(&self) -> String {
        format!("{}/open?ticket={}", self.origin, self.app.guard.ticket)
    }

    /// Serves until the process is told to end, and then finishes a collection that is running.
    pub fn run(self) -> io::Result<()> {
        let app = self.app;
        let early = app.clone();
        // The first result is read while the browser starts. The page meets any error itself.
        std::thread::spawn(move || early.library.open(&[0]).map(drop));
        let router = axum::Router::new()
            .route("/", get(async || asset("index.html")))
            .route("/api/session", get(session))
            .route("/api/{question}", get(answer))
            .route("/api/collect/{action}", post(act))
            .route_layer(middleware::from_fn_with_state(app.clone(), need_token))
            // The page's own files hold no data, and a module's imports cannot carry the token.
            .route("/static/{*name}", get(async |Path(name): Path<String>| asset(&name)))
            // Browsers ask for it again at each step of the history.
            .route("/icon.svg", get(async || ([(header::CACHE_CONTROL, "max-age=86400")], asset("icon.svg"))))
            .route("/open", get(redeem))
            .layer(middleware::from_fn(keep_local))
            .with_state(app.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let served = runtime.block_on(async {
            // Otherwise the end of an answer can wait 40 ms for an acknowledgement.
            let listener = tokio::net::TcpListener::from_std(self.listener)?
                .tap_io(|stream| _ = stream.set_nodelay(true));
            tokio::select! {
                served = axum::serve(listener, router) => served,
                told = told_to_end() => told,
            }
        });
        runtime.shutdown_background();
        app.collections.iter().for_each(Collections::finish);
        served
    }
}

#[cfg(unix)]
async fn told_to_end() -> io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => interrupted,
    }
}

#[cfg(windows)]
async fn told_to_end() -> io::Result<()> {
    tokio::signal::ctrl_c().await
}

fn parameter(request: &Request, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(request.uri().query()?.as_bytes());
    pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into_owned())
}

async fn keep_local(request: Request, next: Next) -> Response {
    let mut response = match guard::is_local(request.headers()) {
        true => next.run(request).await,
        false => (StatusCode::FORBIDDEN, "farprof answers only its own page, at 127.0.0.1 or localhost.\n")
            .into_response(),
    };
    for (name, value) in guard::HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

async fn need_token(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    match app.guard.accepts(parameter(&request, "token").as_deref()) {
        true => next.run(request).await,
        false => (StatusCode::FORBIDDEN, NO_TOKEN).into_response(),
    }
}

async fn redeem(State(app): State<Arc<App>>, request: Request) -> Response {
    match app.guard.redeems(parameter(&request, "ticket").as_deref()) {
        true => Redirect::to(&format!("/?token={}", app.guard.token)).into_response(),
        false => (StatusCode::FORBIDDEN, NO_TOKEN).into_response(),
    }
}

fn asset(name: &str) -> Response {
    match assets::get(name) {
        Some((bytes, media_type)) => ([(header::CONTENT_TYPE, media_type)], bytes).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}

/// Runs `work` off the server's thread. Why a question has no answer is itself an answer, for the
/// page to show, so it has status 200.
async fn reply(work: impl FnOnce() -> Result<Json, String> + Send + 'static) -> Response {
    let text = || work().unwrap_or_else(|error| json!({"error": error})).to_string();
    match tokio::task::spawn_blocking(text).await {
        Ok(text) => ([(header::CONTENT_TYPE, "application/json")], text).into_response(),
        Err(fault) => (StatusCode::INTERNAL_SERVER_ERROR, fault.to_string()).into_response(),
    }
}

async fn session(State(app): State<Arc<App>>) -> Response {
    reply(move || {
        let collection = app.collections.as_ref().and_then(|collections| collections.status(&app.library));
        let analyses = app.collections.as_ref().map(|collections| collections.analyses());
Ok(json!({"results": app.library.entries(), "collects": analyses.is_some(), "analyses": analyses, "collection": collection}))
    })
    .await
}

async fn answer(
    State(app): State<Arc<App>>,
    Path(name): Path<String>,
    RawQuery(query): RawQuery,
) -> Response {
    let Some(answer) = answers::named(&name) else { return StatusCode::NOT_FOUND.into_response() };
    reply(move || {
        let question = Question::parse(&query.unwrap_or_default()).map_err(|error| error.to_string())?;
        answer.to(&question, &app.library).map_err(|error| error.to_string())
    })
    .await
}

async fn act(State(app): State<Arc<App>>, Path(action): Path<String>, body: Bytes) -> Response {
    if app.collections.is_none() {
        return (StatusCode::FORBIDDEN, "Collecting needs `farprof view --collect`.\n").into_response();
    }
    reply(move || {
        let form = serde_json::from_slice(&body).map_err(|error| format!("cannot read the form: {error}"))?;
        app.collections
            .as_ref()
            .map_or(Ok(Json::Null), |collections| collections.act(&action, &form, &app.library))
    })
    .await
}
