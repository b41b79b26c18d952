//! The requests that wait for a slot, and their part in forward-pass metrics.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::protocol::{ForwardPass, Share};
use crate::telemetry::{Load, Pass, Prefill};

/// The length of each waiting prompt.
#[derive(Clone, Default)]
pub struct Queue(Arc<Mutex<Vec<Weak<u32>>>>);

impl Queue {
    /// The request counts as waiting until the result is dropped.
    pub fn join(&self, prompt_tokens: usize) -> Arc<u32> {
        let (mut queue, waiting) = (self.0.lock(), Arc::new(prompt_tokens as u32));
        queue.retain(|other| other.strong_count() > 0);
        queue.push(Arc::downgrade(&waiting));
        waiting
    }

    /// The worker knows the jobs that have a slot; the rest of the queue is here.
    pub fn describe(&self, pass: ForwardPass) -> Pass {
        let (mut scheduled, mut queued) = (Load::default(), Load::default());
        for Share { prompt_tokens, cached, computed } in pass.jobs {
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
            |prompt_tokens| Prefill { prompt_tokens, computed: prompt_tokens, cached: 0 };
        queued
            .prefills
            .extend(self.0.lock().iter().filter_map(|it| Some(unplaced(*it.upgrade()?))));
        Pass { wall_time: pass.wall_time, scheduled, queued }
    }
}
