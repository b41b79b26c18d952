//! Any of three switches turns the forward-pass publisher on.

use crate::config::settings::{
    DYN_FORWARDPASS_METRIC_PORT, ENABLE_FORWARD_PASS_METRICS, FPM_TRACE,
};
use crate::config::value::{Source, Value};
use crate::config::view::View;

pub fn implied_publisher(view: &mut View) {
    let cause = if view.is_on(ENABLE_FORWARD_PASS_METRICS) {
        return;
    } else if view.entry(DYN_FORWARDPASS_METRIC_PORT).source.is_asked() {
        DYN_FORWARDPASS_METRIC_PORT
    } else if view.is_on(FPM_TRACE) {
        FPM_TRACE
    } else {
        return;
    };
    view.declare(ENABLE_FORWARD_PASS_METRICS, Some(Value::Switch(true)), Source::Follows(cause));
}
