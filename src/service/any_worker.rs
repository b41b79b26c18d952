//! The worker under the conversations, and what the server asks of it outside a turn.

use std::sync::Arc;

use super::builtin::Builtin;
use super::model::ModelInfo;
use super::tokenizer::Tokenizer;
use crate::domain::{State, StateId, Tenant};
use crate::store::TenantStore;

#[derive(Clone)]
pub enum AnyWorker {
    Builtin(Arc<Builtin>),
}

impl AnyWorker {
    pub fn model(&self) -> &Arc<ModelInfo> {
        match self {
            Self::Builtin(builtin) => &builtin.model,
        }
    }

    pub fn tokenizer(&self) -> Arc<dyn Tokenizer> {
        match self {
            Self::Builtin(builtin) => builtin.worker(),
        }
    }

    /// The states that its idle slots hold.
    pub fn residents(&self, tenant: &Tenant) -> Vec<Arc<State>> {
        match self {
            Self::Builtin(builtin) => builtin.worker().slots.residents(tenant),
        }
    }

    pub fn forget(&self, state: StateId) {
        let Self::Builtin(builtin) = self;
        builtin.worker().slots.forget(|resident| resident.state.id == state);
    }

    /// Forgets the states that the store no longer has. This blocks.
    pub fn forget_deleted(&self, tenant: &Tenant, store: &TenantStore) {
        let Self::Builtin(builtin) = self;
        builtin.worker().forget_deleted(tenant, store);
    }
}
