//! The model's name, and what it computes on.

use super::Host;
use crate::config::settings::{GPU_LAYERS, MODEL_PATH, SERVED_MODEL_NAME, THREADS};
use crate::config::value::{Source, Value};
use crate::config::view::View;

pub fn served_name(view: &mut View) {
    if let Some(path) = view.get(MODEL_PATH) {
        view.fill(SERVED_MODEL_NAME, Value::Text(path), Source::Follows(MODEL_PATH));
    }
}

pub fn compute(view: &mut View, host: &Host) {
    view.fill(THREADS, Value::Integer(host.cores.into()), Source::Host);
    view.fill(GPU_LAYERS, Value::Integer(if host.gpu_build { -1 } else { 0 }), Source::Host);
}
