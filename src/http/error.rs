//! Failures on the wire. A handler says what went wrong; the gate gives that its route's shape.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::domain::{Error, ErrorKind};

pub type ApiResult<T> = Result<T, ApiError>;

/// The shape in which a route fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
    Engram,
}

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
}

impl ApiError {
    pub fn invalid(field: &str, problem: impl Display) -> Self {
        let error = ErrorKind::InvalidRequest.because(format!("`{field}`: {problem}"));
        Self { param: Some(field.to_owned()), ..error.into() }
    }

    /// A parameter that cannot be honoured. Not a 501, which clients would retry.
    pub fn refused(field: &str, way_out: impl Display) -> Self {
        Self::invalid(field, format_args!("not supported; {way_out}"))
    }

    pub fn forbidden(message: String) -> Self {
        Self { status: StatusCode::FORBIDDEN, code: "forbidden", message, param: None }
    }

    pub fn internal() -> Self {
        Error::internal().into()
    }

    /// An invalid request for which HTTP has a more exact status.
    pub fn protocol(status: StatusCode, message: String) -> Self {
        Self { status, ..ErrorKind::InvalidRequest.because(message).into() }
    }

    pub fn body(self, dialect: Dialect) -> Value {
        match dialect {
            Dialect::OpenAi => json!(OpenAiFailure::from(self)),
            Dialect::Anthropic => json!(AnthropicFailure::from(self)),
            Dialect::Engram => json!(Failure::from(self)),
        }
    }

    pub fn render(self, dialect: Dialect) -> Response {
        let status = self.status;
        let mut response = (status, Json(self.body(dialect))).into_response();
        let headers = response.headers_mut();
        if is_retryable(status) {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        } else if status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        } else if status == StatusCode::CONFLICT {
            // OpenAI's clients would otherwise send a refused turn again, unchanged.
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

pub fn is_retryable(status: StatusCode) -> bool {
    matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
}

impl From<Error> for ApiError {
    fn from(Error { kind, message }: Error) -> Self {
        let status = match kind {
            ErrorKind::InvalidRequest | ErrorKind::ContextLengthExceeded => StatusCode::BAD_REQUEST,
            ErrorKind::Unauthorized => StatusCode::UNAUTHORIZED,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Incompatible
            | ErrorKind::Conflict
            | ErrorKind::ReuseUnavailable
            | ErrorKind::MemorySaverDisabled => StatusCode::CONFLICT,
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Overloaded => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Corrupt | ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            ErrorKind::Unsupported => StatusCode::NOT_IMPLEMENTED,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::StorageFull => StatusCode::INSUFFICIENT_STORAGE,
        };
        Self { status, code: kind.code(), message, param: None }
    }
}

impl IntoResponse for ApiError {
    /// Only carries the error out to the gate, which knows the dialect.
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}

/// How snapshot and operating routes fail.
#[derive(Serialize, ToSchema)]
pub struct Failure {
    /// Always false.
    success: bool,
    code: &'static str,
    /// The cause and the way out.
    message: String,
}

impl From<ApiError> for Failure {
    fn from(ApiError { code, message, .. }: ApiError) -> Self {
        Self { success: false, code, message }
    }
}

/// How generation and tokenizer routes fail, before or during a stream.
#[derive(Serialize, ToSchema)]
pub struct OpenAiFailure {
    error: OpenAiError,
}

#[derive(Serialize, ToSchema)]
struct OpenAiError {
    /// The cause and the way out.
    message: String,
    r#type: &'static str,
    /// The field at fault.
    param: Option<String>,
    code: &'static str,
}

impl From<ApiError> for OpenAiFailure {
    fn from(ApiError { status, code, message, param }: ApiError) -> Self {
        let r#type = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        Self { error: OpenAiError { message, r#type, param, code } }
    }
}

/// How the Messages API fails, before or during a stream.
#[derive(Serialize, ToSchema)]
pub struct AnthropicFailure {
    /// Always `error`.
    r#type: &'static str,
    error: AnthropicError,
}

#[derive(Serialize, ToSchema)]
struct AnthropicError {
    r#type: &'static str,
    /// The cause and the way out.
    message: String,
    code: &'static str,
}

impl From<ApiError> for AnthropicFailure {
    fn from(ApiError { status, code, message, .. }: ApiError) -> Self {
        let r#type = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            _ if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        Self { r#type: "error", error: AnthropicError { r#type, message, code } }
    }
}
