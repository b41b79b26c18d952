//! The spec, and a page that shows it with nothing fetched from outside.

use std::sync::{Arc, LazyLock};

use axum::http::{HeaderValue, Uri, header};
use axum::response::{Html, IntoResponse, Response};
use utoipa_swagger_ui::Config;

use crate::domain::ErrorKind;
use crate::http::error::ApiResult;
use crate::http::{spec::document, table};

/// Its addresses are relative, so that it also works behind a proxy's path prefix.
const PAGE: &str = r##"<!doctype html>
<html lang="en">
<head>
  <meta charset="utf-8">
  <meta name="viewport" content="width=device-width, initial-scale=1">
  <title>snapserve API</title>
  <link rel="icon" href="data:,">
  <link rel="stylesheet" href="docs/swagger-ui.css">
</head>
<body>
  <div id="api"></div>
  <script src="docs/swagger-ui-bundle.js"></script>
  <script>SwaggerUIBundle({url: "openapi.json", dom_id: "#api", deepLinking: true, validatorUrl: null});</script>
</body>
</html>
"##;
const ASSETS: [&str; 2] = ["swagger-ui.css", "swagger-ui-bundle.js"];

/// This document
#[utoipa::path(
    get, path = "/openapi.json", tag = "Information",
    responses((status = 200, description = "OpenAPI 3.1.", body = Object))
)]
pub async fn spec() -> impl IntoResponse {
    // Making it would add a tenth to the time from a start to the first token.
    static SPEC: LazyLock<String> = LazyLock::new(|| document(&table::routes()));
    ([(header::CONTENT_TYPE, "application/json")], SPEC.as_str())
}

/// This document as a page
#[utoipa::path(
    get, path = "/docs", tag = "Information",
    responses((status = 200, description = "It works offline.", body = String, content_type = "text/html"))
)]
pub async fn page() -> Html<&'static str> {
    Html(PAGE)
}

/// The page's style sheet or script
#[utoipa::path(
    get, path = "/docs/{file}", tag = "Information",
    params(("file" = String, Path, example = "swagger-ui.css")),
    responses((status = 200, description = "The file.", content((String = "text/css"), (String = "text/javascript"))))
)]
pub async fn asset(uri: Uri) -> ApiResult<Response> {
    let file = ASSETS
        .into_iter()
        .find(|name| uri.path().strip_prefix("/docs/") == Some(name))
        .and_then(|name| utoipa_swagger_ui::serve(name, Arc::new(Config::default())).ok()?)
        .ok_or_else(|| {
            ErrorKind::NotFound.because("there is no such file; the page is at /docs")
        })?;
    let mut response = ([(header::CONTENT_TYPE, file.content_type)], file.bytes).into_response();
    if file.gzpipped {
        response.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
    }
    Ok(response)
}
