//! The console's files. They hold no data: the page reads everything through the other routes.

use axum::http::{Uri, header};
use axum::response::{IntoResponse, Response};

use crate::domain::ErrorKind;
use crate::http::error::ApiResult;

/// Only these files may run or be loaded, and no script may turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($kind:literal in $folder:literal: $($name:literal)+,)+) => {
        &[$($((concat!("/console/", $name), $kind, include_str!(concat!($folder, $name))),)+)+]
    };
}

/// Each file's path, type and text.
const FILES: &[(&str, &str, &str)] = files! {
    "image/svg+xml" in "../console/": "icon.svg",
    "text/css; charset=utf-8" in "../console/": "base.css" "screens.css",
    "text/javascript; charset=utf-8" in "../console/": "actions.js" "api.js" "browser.js" "chat.js"
        "conversation.js" "conversations.js" "detail.js" "dialog.js" "dom.js" "exchange.js"
        "failure.js" "figures.js" "frame.js" "lines.js" "main.js" "markdown.js" "memory.js"
        "overview.js" "pictures.js" "requests.js" "sessions.js" "transcript.js" "tree.js",
    "text/javascript; charset=utf-8" in "../console/vendor/": "markdown-it.js",
    "text/plain; charset=utf-8" in "../console/vendor/": "markdown-it.LICENSE",
};

/// The console
#[utoipa::path(
    get, path = "/", tag = "Information",
    responses((status = 200, description = "A page that works offline.", body = String, content_type = "text/html"))
)]
pub async fn page() -> Response {
    file("text/html; charset=utf-8", include_str!("../console/index.html"))
}

/// A style sheet, script or image of the console
#[utoipa::path(
    get, path = "/console/{file}", tag = "Information",
    params(("file" = String, Path, example = "main.js")),
    responses((status = 200, description = "The file.", content((String = "text/css"), (String = "text/javascript"))))
)]
pub async fn asset(uri: Uri) -> ApiResult<Response> {
    let found = FILES.iter().find(|(path, ..)| *path == uri.path());
    let (_, kind, text) = found
        .ok_or_else(|| ErrorKind::NotFound.because("there is no such file; the console is at /"))?;
    Ok(file(kind, text))
}

fn file(kind: &'static str, text: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // An upgraded server must not get its old scripts.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}
