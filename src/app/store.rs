//! Opens the store, unless the worker is an SGLang on which no conversation can stand.

use anyhow::ensure;

use crate::config::{Config, Keys, Resolved};
use crate::domain::Usage;
use crate::service::{Control, Keeps};

/// Only a running SGLang tells what it is, so these settings cannot be checked with the others.
pub fn check_worker(control: &Control, config: &Config) -> anyhow::Result<()> {
    let Some(sglang) = &config.sglang else { return Ok(()) };
    let mut unused = sglang.unused_settings.clone();
    match control.backend.facts().keeps {
        Keeps::State => {}
        Keeps::Messages(obstacle) => tracing::warn!(
            "saves keep only their messages, and a restore computes the prompt again, because \
             snapserve's plug-in cannot move this SGLang's state: {obstacle}"
        ),
        Keeps::Nothing(obstacle) => {
            let problems = sglang.problems_without_store.join("\n");
            ensure!(
                problems.is_empty(),
                "{problems}\nit can only where snapserve's plug-in is in use, but {obstacle}"
            );
            unused.extend_from_slice(&sglang.store_settings);
        }
    }
    if !unused.is_empty() {
        tracing::warn!("not passed to SGLang, whose own flags go after --: {}", unused.join(", "));
    }
    Ok(())
}

/// Gives what the store holds, if there is one.
pub async fn open(
    control: &Control,
    resolved: &Resolved,
    keys: &Keys,
) -> anyhow::Result<Option<Usage>> {
    let Some(store) = resolved.site().store.clone() else { return Ok(None) };
    let sglang = resolved.config().sglang.as_ref();
    if let Keeps::Nothing(_) = control.backend.facts().keeps {
        // A clone may have been given a bucket that its original had not.
        let problems = sglang.map(|it| it.problems_without_store.join("\n")).unwrap_or_default();
        ensure!(problems.is_empty(), problems);
        return Ok(None);
    }
    let quotas =
        keys.tenants.iter().filter_map(|key| Some((key.tenant.clone(), key.max_disk_bytes?)));
    let is_optional = sglang
        .is_some_and(|it| it.store_settings.is_empty() && it.problems_without_store.is_empty());
    match control.storage.open(store, quotas.collect()).await {
        // Nobody asked for it, and several such servers may share a machine and its default folder.
        Err(error) if is_optional => {
            tracing::warn!("serving without conversations: {error}");
            Ok(None)
        }
        opened => Ok(Some(opened?)),
    }
}
