//! Which key opens which route, and for whom. Pure: it sees a key and a level, never a handler.

use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;

use crate::config::Keys;
use crate::domain::{ErrorKind, Result, Tenant};
use crate::service::{IdempotencyKey, ReplyMemory};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Level {
    /// No key, ever.
    Open,
    /// The ordinary key, or a tenant's.
    Ordinary,
    /// As `Ordinary`; the admin key too, but only to append.
    Generation,
    /// Any key that can start a generation.
    Any,
    /// The ordinary key. These routes tell of the whole server, so no tenant's.
    Settings,
    /// The admin routes' key, or a tenant's.
    Snapshot,
    /// The admin routes' key. These routes act on the whole server, so no tenant's.
    Operator,
}

/// Keys are compared by their hashes, so that not even their length shows in the time taken.
struct KeyHash([u8; 32]);

impl KeyHash {
    fn of(key: &[u8]) -> Self {
        Self(blake3::hash(key).into())
    }

    fn is(&self, other: Option<&Self>) -> bool {
        other.is_some_and(|other| self.0.ct_eq(&other.0).into())
    }
}

pub struct Keyring {
    api: Option<KeyHash>,
    admin: Option<KeyHash>,
    tenants: Vec<(KeyHash, Tenant)>,
}

impl Keyring {
    pub fn new(keys: &Keys) -> Arc<Self> {
        let hash = |key: &SecretString| KeyHash::of(key.expose_secret().as_bytes());
        Arc::new(Self {
            api: keys.api.as_ref().map(hash),
            admin: keys.admin.as_ref().map(hash),
            tenants: keys
                .tenants
                .iter()
                .map(|entry| (hash(&entry.key), entry.tenant.clone()))
                .collect(),
        })
    }

    /// All that can be decided before the body is read.
    pub fn admit(self: &Arc<Self>, level: Level, key: Option<&[u8]>) -> Result<Pass> {
        let shown = key.map(KeyHash::of);
        let holds = |key: &Option<KeyHash>| key.as_ref().is_some_and(|key| key.is(shown.as_ref()));
        let (api, admin) = (holds(&self.api), holds(&self.admin));
        // A fold, so that the time does not tell which tenant matched.
        let tenant = self
            .tenants
            .iter()
            .fold(None, |found, (key, name)| key.is(shown.as_ref()).then_some(name).or(found));

        let keyless = self.api.is_none() && self.tenants.is_empty();
        let ordinary = if self.api.is_some() { api } else { keyless || admin };
        let privileged = if self.admin.is_some() { admin } else { keyless || api };
        let allowed = match level {
            Level::Open => true,
            Level::Ordinary => ordinary || tenant.is_some(),
            Level::Generation | Level::Any => ordinary || privileged || tenant.is_some(),
            Level::Settings => ordinary,
            Level::Snapshot => privileged || tenant.is_some(),
            Level::Operator => privileged,
        };
        if !allowed {
            let problem = if key.is_some() {
                "this key does not open this route"
            } else {
                "this route needs a key"
            };
            let wanted = self.wanted(level);
            return Err(ErrorKind::Unauthorized
                .because(format!("{problem}; send `Authorization: Bearer KEY` with {wanted}")));
        }
        Ok(Pass {
            keyring: self.clone(),
            tenant: tenant.cloned().unwrap_or_default(),
            admin,
            may_read_stored: privileged || tenant.is_some(),
            append_only: level == Level::Generation && !ordinary && tenant.is_none(),
            reply_memory: ReplyMemory::default(),
        })
    }

    fn wanted(&self, level: Level) -> String {
        let admin_route = matches!(level, Level::Snapshot | Level::Operator);
        let tenants =
            !self.tenants.is_empty() && !matches!(level, Level::Settings | Level::Operator);
        let key = match (self.api.is_some(), self.admin.is_some()) {
            (false, false) if tenants => return "a tenant's key".to_owned(),
            (false, false) => "the admin key, once the server is launched with --admin-api-key",
            (true, true) if admin_route => "the admin key (--admin-api-key)",
            (false, true) => "the admin key (--admin-api-key)",
            (true, _) => "the API key (--api-key)",
        };
        if tenants { format!("a tenant's key or {key}") } else { key.to_owned() }
    }
}

/// A key that got through the gate. What it may do also hangs on two fields of the request.
#[derive(Clone)]
pub struct Pass {
    keyring: Arc<Keyring>,
    tenant: Tenant,
    admin: bool,
    may_read_stored: bool,
    append_only: bool,
    pub reply_memory: ReplyMemory,
}

/// For whom a request runs.
pub struct Caller {
    pub tenant: Tenant,
    pub may_read_stored: bool,
    pub reply_memory: ReplyMemory,
    pub key: Option<IdempotencyKey>,
    /// What a header calls its session.
    pub session: Option<String>,
    /// It has headers that only Codex sends.
    pub is_codex: bool,
    /// It parses a call's arguments, and sends them back without the model's spaces.
    pub compacts_arguments: bool,
}

impl Pass {
    pub fn check_append(&self, appends: bool) -> Result<()> {
        if self.append_only && !appends {
            return Err(ErrorKind::Unauthorized.because(
                "the admin key opens this route only for `history: \"append\"`; send the API key (--api-key)",
            ));
        }
        Ok(())
    }

    /// `named` is the request's `tenant` field.
    pub fn caller(&self, named: Option<Tenant>) -> Result<Caller> {
        let tenant = named.unwrap_or_else(|| self.tenant.clone());
        if tenant != self.tenant {
            if self.keyring.tenants.is_empty() {
                return Err(ErrorKind::InvalidRequest
                    .because("`tenant`: this server has no tenants; leave it out, or launch with --tenant-keys"));
            }
            if !self.admin {
                return Err(ErrorKind::Unauthorized
                    .because("only the admin key reaches another tenant; leave `tenant` out"));
            }
            if !self.keyring.tenants.iter().any(|(_, known)| *known == tenant) {
                let name = tenant.as_str();
                return Err(
                    ErrorKind::NotFound.because(format!("--tenant-keys lists no tenant {name:?}"))
                );
            }
        }
        Ok(Caller {
            tenant,
            may_read_stored: self.may_read_stored,
            reply_memory: self.reply_memory.clone(),
            key: None,
            session: None,
            is_codex: false,
            compacts_arguments: false,
        })
    }
}
