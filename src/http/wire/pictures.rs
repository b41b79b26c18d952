//! Pictures as the APIs carry them: as base64, alone or in a `data:` URL.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};

use crate::domain::Picture;
use crate::http::error::{ApiError, ApiResult};

/// How a part gives its picture.
pub enum Source {
    Base64(String),
    /// A URL or a file's id, neither of which the server follows.
    Elsewhere,
}

impl Source {
    pub fn of_url(url: Option<String>) -> Self {
        let mut url = url.unwrap_or_default();
        let is_data = url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
        match url.find(',').filter(|_| is_data) {
            Some(comma) => Self::Base64(url.split_off(comma + 1)),
            None => Self::Elsewhere,
        }
    }
}

pub fn read(field: &str, base64: String) -> ApiResult<Picture> {
    let mut digits = base64.into_bytes();
    // Some encoders break their lines.
    digits.retain(|digit| !digit.is_ascii_whitespace());
    let file = STANDARD_PAD_INDIFFERENT.decode(digits).map_err(|error| {
        ApiError::invalid(field, format_args!("the picture's data is not base64: {error}"))
    })?;
    Picture::read(file).map_err(|error| ApiError::invalid(field, error))
}

pub fn not_fetched(field: &str) -> ApiError {
    let way_out =
        "this server fetches no URL and keeps no files, so send the picture as base64 data";
    ApiError::refused(field, way_out)
}

pub fn data_url(picture: &Picture) -> String {
    format!("data:{};base64,{}", picture.media_type, STANDARD.encode(&*picture.file))
}
