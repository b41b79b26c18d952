//! The requests that wait for a slot, and their part in forward-pass metrics.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::domain::RequestId;
use crate::protocol;
use crate::telemetry::{Load, Pass, Prefill};

#[derive(Clone, Default)]
pub struct Queue(Arc<Mutex<HashMap<Place, u32>>>);

type Place = (crate::domain::Tenant, RequestId);

pub struct Waiting(Queue, Place);

impl Queue {
    pub fn join(&self, place: Place, prompt_tokens: u32) -> Waiting {
        self.0.lock().insert(place.clone(), prompt_tokens);
        Waiting(self.clone(), place)
    }

    /// The worker knows the jobs that have a slot; the rest of the queue is here.
    pub fn describe(&self, pass: protocol::Pass) -> Pass {
        let (mut scheduled, mut queued) = (Load::default(), Load::default());
        for protocol::Share { prompt_tokens, cached, computed } in pass.jobs {
            let load = if computed > 0 { &mut scheduled } else { &mut queued };
            match prompt_tokens.saturating_sub(cached) {
                0 => load.decode_kv_tokens.push(cached),
                left => {
                    let computed = if computed > 0 { computed.min(left) } else { left };
                    load.prefills.push(Prefill { prompt_tokens, computed, cached });
                }
            }
        }
        let unplaced =
            |&prompt_tokens: &u32| Prefill { prompt_tokens, computed: prompt_tokens, cached: 0 };
        queued.prefills.extend(self.0.lock().values().map(unplaced));
        Pass { wall_time: pass.wall_time, scheduled, queued }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
