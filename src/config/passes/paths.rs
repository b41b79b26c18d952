//! Where the store and the caches live.

use std::path::PathBuf;

use super::Host;
use crate::config::settings::{
    ALL, HF_HOME, HF_HUB_CACHE, HF_TOKEN_PATH, MODEL_CACHE_DIR, SNAPSHOT_DIR,
};
use crate::config::value::{Kind, Source};
use crate::config::view::View;

/// No shell does this for a file, a manifest or `--flag=~/path`.
pub fn expand_home(view: &mut View, host: &Host) {
    let Some(home) = &host.home else { return };
    for setting in ALL.iter().filter(|setting| matches!(setting.kind, Kind::Path(_))) {
        if let Some(path) = view.get::<PathBuf>(setting)
            && let Ok(rest) = path.strip_prefix("~")
        {
            view.normalise(setting, home.join(rest));
        }
    }
}

pub fn own_folders(view: &mut View, host: &Host) {
    if let Some(data) = &host.data_home {
        view.fill(SNAPSHOT_DIR, data.join("snapserve/snapshots"), Source::Default);
    }
    if let Some(cache) = &host.cache_home {
        view.fill(MODEL_CACHE_DIR, cache.join("snapserve"), Source::Default);
    }
}

/// The layout of the hub's own clients, so that one download serves them and us.
pub fn hub_folders(view: &mut View, host: &Host) {
    if let Some(cache) = host.cache_home.clone().or_else(|| view.get(MODEL_CACHE_DIR)) {
        view.fill(HF_HOME, cache.join("huggingface"), Source::Default);
    }
    if let Some(hub_home) = view.get::<PathBuf>(HF_HOME) {
        view.fill(HF_HUB_CACHE, hub_home.join("hub"), Source::Follows(HF_HOME));
        view.fill(HF_TOKEN_PATH, hub_home.join("token"), Source::Follows(HF_HOME));
    }
}
