//! The RAM tier's budget and the memory saver.

use super::Host;
use crate::config::settings::{
    DYN_GMS_USE_V1, ENABLE_MEMORY_SAVER, ENABLE_MEMORY_TIERS, MAX_WARM_MEMORY_GB,
};
use crate::config::value::{GIB, Source, Value};
use crate::config::view::View;

const MOST_GB: f64 = 10.0;
const UNKNOWN_HOST_GB: f64 = 2.0;

pub fn ram_budget(view: &mut View, host: &Host) {
    if !view.is_on(ENABLE_MEMORY_TIERS) {
        view.declare(
            MAX_WARM_MEMORY_GB,
            Some(Value::Number(0.0)),
            Source::Follows(ENABLE_MEMORY_TIERS),
        );
    }
    let quarter = host.memory_bytes.map_or(UNKNOWN_HOST_GB, |bytes| bytes as f64 / GIB / 4.0);
    let rounded = (quarter.min(MOST_GB) * 100.0).round() / 100.0;
    view.fill(MAX_WARM_MEMORY_GB, Value::Number(rounded), Source::Host);
}

/// Dynamo's memory service needs the saver.
pub fn saver_for_gms(view: &mut View) {
    if view.uses_gms() {
        view.declare(
            ENABLE_MEMORY_SAVER,
            Some(Value::Switch(true)),
            Source::Follows(DYN_GMS_USE_V1),
        );
    }
}
