//! Checks on one field, each of which names the field when it fails.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::Serialize;

use crate::domain::Error;
use crate::http::error::{ApiError, ApiResult};

pub fn name<T: FromStr<Err = Error>>(field: &str, text: Option<String>) -> ApiResult<Option<T>> {
    text.map(|text| text.parse().map_err(|error| ApiError::invalid(field, error))).transpose()
}

pub fn ensure(holds: bool, field: &str, problem: impl Display) -> ApiResult<()> {
    holds.then_some(()).ok_or_else(|| ApiError::invalid(field, problem))
}

pub fn required<T>(field: &str, value: Option<T>) -> ApiResult<T> {
    value.ok_or_else(|| ApiError::invalid(field, "this field is required"))
}

pub fn within<T: PartialOrd + Display>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> ApiResult<Option<T>> {
    match value {
        Some(value) if !range.contains(&value) => Err(ApiError::invalid(
            field,
            format_args!("{value} is out of range; use {} to {}", range.start(), range.end()),
        )),
        value => Ok(value),
    }
}

pub fn at_most(field: &str, count: usize, limit: usize, unit: &str) -> ApiResult<()> {
    ensure(count <= limit, field, format_args!("{count} {unit} are over the limit of {limit}"))
}

/// Bounds a value by its size as compact JSON.
pub fn json_at_most(field: &str, value: &impl Serialize, limit: usize) -> ApiResult<()> {
    let json = serde_json::to_vec(value).expect("it was JSON already");
    at_most(field, json.len(), limit, "bytes")
}
