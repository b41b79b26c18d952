//! The scan of a Mamba2 layer and of a gated delta net. Each head's state is a matrix, and a token does
//! this to each of its rows:
//!
//! ```text
//! change = strength * value                         in Mamba2
//! change = strength * (value - decay * row · key)   in a delta net
//! row    = decay * row + change * key
//! output = row · query
//! ```

use super::states::{Copies, States};
use super::tape::Replay;
use crate::engine::kernels::ahead::Ahead;
use crate::engine::kernels::node::{Node, counts, floats, source, width};
use crate::engine::kernels::operation::{Operation, Worker};
use crate::engine::kernels::plan::Planner;
use crate::engine::kernels::simd::{Simd, read, write};

/// The rows that are updated together.
const ROWS: usize = 4;
/// A task takes this many rows of a head through all tokens, so they stay in the core's first cache.
const BAND: usize = 32;

struct Scan<S> {
    shape: Shape<S>,
    states: States,
    /// Each has a row for each head or group, token and sequence.
    queries: Node,
    keys: Node,
    values: Node,
    gates: Gates,
    result: Node,
}

#[derive(Clone, Copy)]
enum Gates {
    /// A step for each head, token and sequence, and a rate of decay for each head.
    Mamba2 { steps: Node, rates: Node },
    /// Each has a number for each head, token and sequence.
    DeltaNet { log_decays: Node, strengths: Node },
}

#[derive(Clone, Copy)]
struct Shape<S> {
    simd: S,
    /// Of a head's state.
    width: usize,
    height: usize,
    heads: usize,
    /// The heads of a group share their keys and queries.
    groups: usize,
    /// How many heads in a row have one group.
    neighbours: usize,
}

/// Some rows of one head.
#[derive(Clone, Copy)]
struct Band {
    head: usize,
    group: usize,
    /// Its first row, counted through all heads.
    first: usize,
    rows: usize,
}

/// Mamba1 has a rate for each number of a state, and a node with rollback gives several states.
pub fn plan_mamba2<S: Simd>(simd: S, planner: &mut Planner<'_>, index: usize) -> Option<()> {
    let node = planner.graph.nodes[index];
    let [before, values, steps, rates, keys, queries] = std::array::from_fn(|at| source(node, at));
    let neighbours = counts(values)[0] / counts(keys)[0];
    let gates = (width(rates) == 1).then_some(Gates::Mamba2 { steps, rates })?;
    plan(simd, planner, index, [before, queries, keys, values], gates, neighbours)
}

/// Kimi's has a decay for each column.
pub fn plan_delta_net<S: Simd>(simd: S, planner: &mut Planner<'_>, index: usize) -> Option<()> {
    let node = planner.graph.nodes[index];
    let [queries, keys, values, log_decays, strengths, before] =
        std::array::from_fn(|at| source(node, at));
    let gates = (width(log_decays) == 1).then_some(Gates::DeltaNet { log_decays, strengths })?;
    plan(simd, planner, index, [before, queries, keys, values], gates, 1)
}

fn plan<S: Simd>(
    simd: S,
    planner: &mut Planner<'_>,
    index: usize,
    [before, queries, keys, values]: [Node; 4],
    gates: Gates,
    neighbours: usize,
) -> Option<()> {
    let result = planner.graph.nodes[index];
    let copies = Copies::find(planner.graph, index, before)?;
    let shape = Shape {
        simd,
        width: width(keys),
        height: width(values),
        heads: counts(values)[0],
        groups: counts(keys)[0],
        neighbours,
    };
    let suits = result.op_params[0] == 1
        && shape.width.is_multiple_of(16)
        && shape.height.is_multiple_of(ROWS)
        && shape.width * shape.height * shape.heads == copies.numbers()
        && queries.ne == keys.ne
        && keys.ne[2..] == values.ne[2..];
    suits.then(|| {
        let states = copies.take_over(planner);
        planner.put(index, Scan { shape, states, queries, keys, values, gates, result });
    })
}

impl<S: Simd> Operation for Scan<S> {
    unsafe fn run(&self, worker: &Worker<'_>) {
        let shape = self.shape;
        let [_, tokens, sequences] = counts(self.values);
        let parts = shape.parts();
        let tape =
            |sequence| Some(worker.pass.trial.as_ref()?.tape(self.states, sequence, shape, tokens));
        let tapes = Vec::from_iter((0..sequences).map(tape));
        let mut scratch = Vec::<f32>::with_capacity(BAND * shape.width);
        for task in worker.thread.take(sequences * parts) {
            let (sequence, band) = (task / parts, shape.band(task % parts));
            let state = self.states.of(sequence).wrapping_add(band.first * shape.width);
            let tape = tapes[sequence];
            let to = if tape.is_some() { scratch.as_mut_ptr() } else { state };
            shape.simd.enter(
                #[inline(always)]
                // SAFETY: `plan` checked the shapes, and each task has a band of its own.
                || unsafe { self.scan(sequence, band, state, to, tape) },
            );
        }
    }
}

impl<S: Simd> Scan<S> {
    /// Takes a band through all tokens. It reads the rows at `from`, and keeps them at `to` after that.
    ///
    /// # Safety
    /// Both have room for the band, and no other thread uses them.
    #[inline(always)]
    unsafe fn scan(
        &self,
        sequence: usize,
        band: Band,
        mut from: *const f32,
        to: *mut f32,
        tape: Option<*mut f32>,
    ) {
        let shape = self.shape;
        let Shape { simd, width, height, heads, .. } = shape;
        let tokens = counts(self.values)[1];
        let mut ahead = shape.after(band, from, tokens);
        let is_delta_net = matches!(self.gates, Gates::DeltaNet { .. });
        let scale = if is_delta_net { (width as f32).sqrt().recip() } else { 1.0 };
        for token in 0..tokens {
            // SAFETY: the caller's promise, and the engine checked the sources' shapes.
            unsafe {
                let (decay, strength) = self.gates.at(band.head, token, sequence);
                let query = floats(self.queries, [band.group, token, sequence]);
                let key = floats(self.keys, [band.group, token, sequence]);
                let values =
                    floats(self.values, [band.head, token, sequence]).add(band.first % height);
                // The result begins with the outputs of all tokens.
                let outputs =
                    floats(self.result, [0; 3]).add((sequence * tokens + token) * heads * height);

                let mut changes = [0.0; BAND];
                values.copy_to(changes.as_mut_ptr(), band.rows);
                let changes = &mut changes.as_chunks_mut::<ROWS>().0[..band.rows / ROWS];
                for (index, changes) in changes.iter_mut().enumerate() {
                    let known = match is_delta_net {
                        true => shape.products(from.add(index * ROWS * width), key),
                        false => [0.0; ROWS],
                    };
                    for (change, known) in changes.iter_mut().zip(known) {
                        *change = strength * (*change - decay * known);
                    }
                }
                for (index, &changes) in changes.iter().enumerate() {
                    let at = index * ROWS * width;
                    let sums = shape.update(from.add(at), to.add(at), decay, changes, key, query);
                    let mut totals = simd.totals(sums);
                    totals.iter_mut().for_each(|total| *total *= scale);
                    write(outputs.add(band.first + index * ROWS), totals);
                    ahead.advance(1);
                }
                from = to;

                if let Some(tape) = tape {
                    let entry = shape.entry_of(band, tape.add(token * shape.entry()));
                    entry.changes.copy_from(changes.as_ptr().cast(), band.rows);
                    // One band writes what several share.
                    if band.first == band.head * height {
                        *entry.decay = decay;
                        if band.head == band.group * shape.neighbours {
                            entry.key.copy_from(key, width);
                        }
                    }
                }
            }
        }
    }
}

impl Gates {
    /// The decay and the strength.
    ///
    /// # Safety
    /// The sources have been computed, and have such a place.
    #[inline(always)]
    unsafe fn at(self, head: usize, token: usize, sequence: usize) -> (f32, f32) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Mamba2 { steps, rates } => {
                    let step = softplus(*floats(steps, [token, sequence, 0]).add(head));
                    ((step * *floats(rates, [head, 0, 0])).exp(), step)
                }
                Self::DeltaNet { log_decays, strengths } => {
                    let place = [head, token, sequence];
                    ((*floats(log_decays, place)).exp(), *floats(strengths, place))
                }
            }
        }
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

/// A band's places in one token's entry of a tape.
struct Entry {
    decay: *mut f32,
    changes: *mut f32,
    key: *mut f32,
}

impl<S: Simd> Shape<S> {
    fn band(self, part: usize) -> Band {
        let bands = self.height.div_ceil(BAND);
        let (head, first) = (part / bands, part % bands * BAND);
        let group = head / self.neighbours % self.groups;
        Band { head, group, first: head * self.height + first, rows: BAND.min(self.height - first) }
    }

    /// The next band, which is asked for while this one, at `rows`, goes through its tokens.
    #[inline(always)]
    fn after(self, band: Band, rows: *const f32, tokens: usize) -> Ahead {
        let bytes = band.rows * self.width * size_of::<f32>();
        let next = Ahead::bytes(rows.addr() + bytes..rows.addr() + 2 * bytes);
        next.spread_over(tokens * band.rows / ROWS)
    }

    #[inline(always)]
    fn entry_of(self, band: Band, entry: *mut f32) -> Entry {
        let changes = entry.wrapping_add(self.heads);
        let keys = changes.wrapping_add(self.heads * self.height);
        Entry {
            decay: entry.wrapping_add(band.head),
            changes: changes.wrapping_add(band.first),
            key: keys.wrapping_add(band.group * self.width),
        }
    }

    /// # Safety
    /// The rows and the key are readable.
    #[inline(always)]
    unsafe fn products(self, rows: *const f32, key: *const f32) -> [f32; ROWS] {
        let Self { simd, width, .. } = self;
        let mut sums = [simd.splat(0.0); ROWS];
        for column in (0..width / S::LANES).map(|vector| vector * S::LANES) {
            for (row, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                *sum = unsafe {
                    simd.fma(read(rows.add(row * width + column)), read(key.add(column)), *sum)
                };
            }
        }
        simd.totals(sums)
    }

    /// Returns each new row's products with the query, lane by lane.
    ///
    /// # Safety
    /// The rows at `from`, the key and the query are readable, and those at `to` writable.
    #[inline(always)]
    unsafe fn update(
        self,
        from: *const f32,
        to: *mut f32,
        decay: f32,
        changes: [f32; ROWS],
        key: *const f32,
        query: *const f32,
    ) -> [S::Floats; ROWS] {
        let Self { simd, width, .. } = self;
        let mut sums = [simd.splat(0.0); ROWS];
        for column in (0..width / S::LANES).map(|vector| vector * S::LANES) {
            // SAFETY: the caller's promise.
            unsafe {
                let key = read(key.add(column));
                let query = read(query.add(column));
                for (row, sum) in sums.iter_mut().enumerate() {
                    let at = row * width + column;
                    let faded = simd.mul(read(from.add(at)), simd.splat(decay));
                    let state = simd.fma(simd.splat(changes[row]), key, faded);
                    write(to.add(at), state);
                    *sum = simd.fma(state, query, *sum);
                }
            }
        }
        sums
    }
}

/// An entry is each head's decay, each row's change, and each group's key.
impl<S: Simd> Replay for Shape<S> {
    fn entry(&self) -> usize {
        self.heads * (1 + self.height) + self.groups * self.width
    }

    fn parts(&self) -> usize {
        self.heads * self.height.div_ceil(BAND)
    }

    unsafe fn apply(&self, part: usize, state: *mut f32, tape: *const f32, tokens: usize) {
        let (shape, band) = (*self, self.band(part));
        shape.simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe {
                let rows = state.add(band.first * shape.width);
                let mut ahead = shape.after(band, rows, tokens);
                for token in 0..tokens {
                    let entry = shape.entry_of(band, tape.add(token * shape.entry()).cast_mut());
                    for first in (0..band.rows / ROWS).map(|index| index * ROWS) {
                        let rows = rows.add(first * shape.width);
                        let changes = read(entry.changes.add(first));
                        // No output is wanted, so any query will do.
                        shape.update(rows, rows, *entry.decay, changes, entry.key, entry.key);
                        ahead.advance(1);
                    }
                }
            },
        );
    }
}
