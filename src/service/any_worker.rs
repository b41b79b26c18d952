//! The worker under the conversations, and what the server asks of it outside a turn.

use std::sync::Arc;

use super::builtin::Builtin;
use super::model::ModelInfo;
use super::sglang::SglangWorker;
use super::tokenizer::Tokenizer;
use crate::domain::{State, StateId, Tenant};
use crate::store::TenantStore;

#[derive(Clone)]
pub enum AnyWorker {
    Builtin(Arc<Builtin>),
    Sglang(Arc<SglangWorker>),
}

impl AnyWorker {
    pub fn model(&self) -> &Arc<ModelInfo> {
        match self {
            Self::Builtin(builtin) => &builtin.model,
            Self::Sglang(sglang) => &sglang.model,
        }
    }

    pub fn tokenizer(&self) -> Arc<dyn Tokenizer> {
        match self {
            Self::Builtin(builtin) => builtin.worker(),
            Self::Sglang(sglang) => sglang.clone(),
        }
    }

    /// Whether its states can be stored at all.
    pub fn keeps_state(&self) -> bool {
        match self {
            Self::Builtin(_) => true,
            Self::Sglang(sglang) => sglang.keeps_state(),
        }
    }

    /// Whether this is all that it had to give for a request, so that a save takes it as it is.
    pub fn gave_only_text(&self, state: &State) -> bool {
        matches!(self, Self::Sglang(_)) && state.lacks_pieces()
    }

    /// The states that its idle slots hold. SGLang tells nothing of what it holds.
    pub fn residents(&self, tenant: &Tenant) -> Vec<Arc<State>> {
        match self {
            Self::Builtin(builtin) => builtin.worker().slots.residents(tenant),
            Self::Sglang(_) => Vec::new(),
        }
    }

    pub fn forget(&self, state: StateId) {
        if let Self::Builtin(builtin) = self {
            builtin.worker().slots.forget(|resident| resident.state.id == state);
        }
    }

    /// Forgets the states that the store no longer has. This blocks.
    pub fn forget_deleted(&self, tenant: &Tenant, store: &TenantStore) {
        if let Self::Builtin(builtin) = self {
            builtin.worker().forget_deleted(tenant, store);
        }
    }
}
