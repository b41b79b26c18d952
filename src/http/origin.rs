//! A body is JSON whatever its type, so a browser would send one from any page without asking
//! first. Requests from foreign pages are therefore refused here, not left to CORS.

use axum::http::{HeaderMap, HeaderValue, header};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, Any, CorsLayer};

use super::error::{ApiError, ApiResult};

#[derive(Clone)]
pub struct Origins(pub Vec<String>);

impl Origins {
    fn lists(&self, origin: Option<&HeaderValue>) -> bool {
        self.0.iter().any(|listed| listed == "*" || origin.is_some_and(|origin| origin == listed))
    }

    /// `linkable` routes change and tell nothing, so a link from another site may lead to them.
    pub fn check(&self, headers: &HeaderMap, linkable: bool) -> ApiResult<()> {
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let origin = headers.get(header::ORIGIN);
        let foreign = match (origin, text("sec-fetch-site")) {
            (_, Some("same-origin")) => false,
            (Some(_), _) => {
                let authority = text("origin").and_then(|origin| origin.split_once("://"));
                !authority
                    .zip(text("host"))
                    .is_some_and(|((_, theirs), ours)| theirs.eq_ignore_ascii_case(ours))
            }
            // An image or a link sends a GET with no origin.
            (None, site) => !linkable && matches!(site, Some("cross-site" | "same-site")),
        };
        if !foreign || self.lists(origin) {
            return Ok(());
        }
        let page =
            origin.map_or("another site".to_owned(), |origin| format!("the origin {origin:?}"));
        Err(ApiError::forbidden(format!(
            "browser requests from {page} are refused; list it with --cors-origin"
        )))
    }

    /// Lets the listed origins read replies. Absent when there are none.
    pub fn cors(&self) -> Option<CorsLayer> {
        let origins = self.clone();
        let layer = CorsLayer::new()
            .allow_origin(AllowOrigin::predicate(move |origin, _| origins.lists(Some(origin))))
            .allow_methods(AllowMethods::mirror_request())
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(Any);
        (!self.0.is_empty()).then_some(layer)
    }
}
