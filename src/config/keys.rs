//! Keys are read when a site is bound, which in a pod is after restore. No error quotes one.

use std::path::Path;

use anyhow::{Context, anyhow, bail};
use secrecy::{ExposeSecret, SecretString};

use super::value::{Gigabytes, parse_secret};
use super::{HubConfig, KeySource, KeySources, file};
use crate::domain::Tenant;
use crate::sys;

#[derive(Clone, Debug, Default)]
pub struct Keys {
    pub api: Option<SecretString>,
    pub admin: Option<SecretString>,
    pub tenants: Vec<TenantKey>,
}

#[derive(Clone, Debug)]
pub struct TenantKey {
    pub tenant: Tenant,
    pub key: SecretString,
    pub max_disk_bytes: Option<u64>,
}

impl KeySource {
    pub fn read(&self) -> anyhow::Result<SecretString> {
        match self {
            Self::Inline(key) => Ok(key.clone()),
            Self::File(path) => read_key(path)
                .with_context(|| format!("cannot use the key file {}", path.display())),
        }
    }
}

impl KeySources {
    pub fn read(&self) -> anyhow::Result<Keys> {
        let api = self.api.as_ref().map(KeySource::read).transpose()?;
        let admin = self.admin.as_ref().map(KeySource::read).transpose()?;
        let mut keys = Keys { api, admin, tenants: Vec::new() };
        if let Some(path) = &self.tenants_file {
            add_tenants(&mut keys, path)
                .with_context(|| format!("cannot use the tenant file {}", path.display()))?;
        }
        Ok(keys)
    }
}

impl HubConfig {
    /// Most users have no token file, so an unusable one only means no token.
    pub fn read_token(&self) -> Option<SecretString> {
        self.token.clone().or_else(|| read_key(self.token_file.as_ref()?).ok())
    }
}

fn read_key(path: &Path) -> anyhow::Result<SecretString> {
    parse_secret(&sys::read_text(path)?).map_err(anyhow::Error::msg)
}

fn add_tenants(keys: &mut Keys, path: &Path) -> anyhow::Result<()> {
    let table = file::read_table(path).map_err(anyhow::Error::msg)?;
    only_keys(&table, &["tenants"])?;
    let tenants = table.get("tenants").and_then(toml::Value::as_table);
    let Some(tenants) = tenants.filter(|tenants| !tenants.is_empty()) else {
        bail!("it names no tenant; add a [tenants.NAME] table with a key");
    };
    for (name, entry) in tenants {
        let new = tenant(name, entry).with_context(|| format!("tenant {name:?}"))?;
        let same = |key: &SecretString| key.expose_secret() == new.key.expose_secret();
        if keys.api.iter().chain(&keys.admin).any(same) {
            bail!("tenant {name:?} has the server's own key; give it another");
        }
        if let Some(other) = keys.tenants.iter().find(|other| same(&other.key)) {
            bail!(
                "tenants {:?} and {name:?} share a key; give each its own",
                other.tenant.as_str()
            );
        }
        keys.tenants.push(new);
    }
    Ok(())
}

fn tenant(name: &str, entry: &toml::Value) -> anyhow::Result<TenantKey> {
    let entry = entry.as_table().context("expected a table with a key")?;
    only_keys(entry, &["key", "max_disk_gb"])?;
    let key = entry.get("key").context("it has no key")?;
    let quota = entry.get("max_disk_gb").map(|quota| {
        let gigabytes = file::scalar(quota).and_then(|text| text.parse::<f64>().ok());
        let gigabytes = gigabytes.filter(|number| number.is_finite() && *number > 0.0);
        gigabytes.context("max_disk_gb must be a number above 0; leave it out for no quota")
    });
    Ok(TenantKey {
        tenant: name.parse()?,
        key: file::secret(key).and_then(parse_secret).map_err(anyhow::Error::msg)?,
        max_disk_bytes: quota.transpose()?.map(|gigabytes| Gigabytes(gigabytes).bytes()),
    })
}

fn only_keys(table: &toml::Table, known: &[&str]) -> anyhow::Result<()> {
    match table.keys().find(|key| !known.contains(&key.as_str())) {
        Some(key) => Err(anyhow!(file::unknown_key(key, known.iter().map(|&key| key.to_owned())))),
        None => Ok(()),
    }
}
