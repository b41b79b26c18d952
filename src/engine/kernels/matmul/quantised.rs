//! Products with quantised weights. A piece of some rows is unpacked into a panel, which stays in the
//! first cache while every input goes through it. So weights are read once for any batch. A batch of one
//! tile needs no panel.
//!
//! A group's products are summed in integers, which is exact, and a result adds its groups from left
//! to right. Tiles of every size do just that, so a result does not depend on its tile.

use std::mem::MaybeUninit;

use super::Matrix;
use super::formats::{Blocks, Format, GROUP, Group, Scheme};
use super::rounding::{GROUPS, Needs, PIECE, Rounded};
use super::routes::{Route, tiles};
use crate::engine::kernels::ahead::{Ahead, LINE};
use crate::engine::kernels::node::{Node, row_count};
use crate::engine::kernels::simd::{Hint, ROUNDER, Simd, unrolled, write};

/// The vectors of rows in a tile.
const STRIPS: usize = 2;
/// The most inputs in a tile.
pub const TOKENS: usize = 4;

/// The relative times of one group: to unpack for a strip, to load for a tile, and to multiply
/// by one input. They set the pace at which the next weights are asked for.
const UNPACKING: usize = 20;
const LOADING: usize = 6;
const MULTIPLYING: usize = 10;

type Panel<S> = [[Group<S>; STRIPS]; GROUPS];
type Sums<S> = [<S as Simd>::Floats; STRIPS];

/// The functions for one format.
pub struct Kernel<S: Simd> {
    pub needs: Needs,
    /// The bytes of a piece of a row.
    piece_bytes: usize,
    unpack: unsafe fn(S, Matrix, *mut Panel<S>, &mut Ahead),
    /// Both by the number of inputs.
    tiles: [unsafe fn(S, &Tile<'_, S>, &mut Ahead); TOKENS],
    sweeps: [unsafe fn(S, &Sweep<'_, S>, &mut Ahead); TOKENS],
}

impl<S: Simd> Kernel<S> {
    pub fn new<F: Format>() -> Self {
        let bias = if F::Scheme::BITS == 8 { S::BIAS.into() } else { 0 };
        let zero = (!F::Scheme::HAS_MINIMUM).then_some(F::ZERO + bias);
        Self {
            needs: Needs { is_fine: F::Scheme::IS_FINE, halves: F::Scheme::HALVES, zero },
            piece_bytes: PIECE / F::WIDTH * F::BYTES,
            unpack: unpack::<S, F>,
            tiles: [
                tile::<S, F::Scheme, 1>,
                tile::<S, F::Scheme, 2>,
                tile::<S, F::Scheme, 3>,
                tile::<S, F::Scheme, 4>,
            ],
            sweeps: [sweep::<S, F, 1>, sweep::<S, F, 2>, sweep::<S, F, 3>, sweep::<S, F, 4>],
        }
    }
}

/// One thread's part in one product.
pub struct Job<'a, S: Simd> {
    kernel: &'a Kernel<S>,
    rounded: *const Rounded,
    inputs: usize,
    /// For each route, over the pieces so far.
    sums: Vec<Sums<S>>,
    /// A copy of the last rows of a matrix, if they do not fill a tile.
    padded: Vec<u8>,
}

/// A tile's rows over their whole width, for a batch that is one tile.
struct Sweep<'a, S: Simd> {
    rows: Matrix,
    /// The first piece of the first input, and the distance to its next.
    rounded: *const Rounded,
    stride: usize,
    routes: &'a [Route],
    /// One for each route, unless the sums have a `place` in the outputs.
    sums: *mut Sums<S>,
    place: Option<usize>,
}

struct Tile<'a, S: Simd> {
    panel: *const Panel<S>,
    groups: usize,
    /// This piece of the first input.
    rounded: *const Rounded,
    routes: &'a [Route],
    /// Those of later tiles, whose first inputs are asked for meanwhile.
    later: &'a [Route],
    /// One for each route. The first piece does not read them.
    sums: *mut Sums<S>,
    is_first: bool,
    /// For the last piece, where in each output the sums go instead.
    place: Option<usize>,
}

impl<'a, S: Simd> Job<'a, S> {
    pub fn new(kernel: &'a Kernel<S>, inputs: Node, rounded: *const Rounded) -> Self {
        let inputs = row_count(inputs);
        Self { kernel, rounded, inputs, sums: Vec::new(), padded: Vec::new() }
    }

    /// # Safety
    /// The matrix holds weights of the kernel's format. Each route has an input of its width, rounded
    /// for that format, and room for an output of its height that no other thread uses.
    pub unsafe fn multiply(&mut self, simd: S, matrix: Matrix, routes: &[Route], ahead: Ahead) {
        let height = STRIPS * S::LANES;
        let tiles = tiles(routes, TOKENS).len();
        let work = STRIPS * UNPACKING + tiles * LOADING + routes.len() * MULTIPLYING;
        let mut ahead =
            ahead.spread_over(matrix.height.div_ceil(height) * matrix.width / GROUP * work);
        self.sums.reserve(routes.len());
        for first in (0..matrix.height).step_by(height) {
            let rows = matrix.rows(first..first + height);
            if rows.height == height {
                // SAFETY: the caller's promise.
                unsafe { self.multiply_strips(simd, rows, routes, Some(rows.first), &mut ahead) };
                continue;
            }
            // SAFETY: the caller's promise, and the copy has a whole tile's rows.
            unsafe {
                let padded = self.pad(rows, height);
                self.multiply_strips(simd, padded, routes, None, &mut ahead);
                for (index, route) in routes.iter().enumerate() {
                    let sums = self.sums.as_ptr().add(index);
                    route.output.add(rows.first).copy_from(sums.cast(), rows.height);
                }
            }
        }
    }

    /// # Safety
    /// The rows are readable.
    unsafe fn pad(&mut self, rows: Matrix, height: usize) -> Matrix {
        let stride = rows.width * self.kernel.piece_bytes / PIECE;
        self.padded.resize(height * stride, 0);
        for (row, to) in self.padded.chunks_mut(stride).take(rows.height).enumerate() {
            // SAFETY: a row has that many bytes.
            unsafe { rows.row(row).copy_to(to.as_mut_ptr(), stride) };
        }
        Matrix { data: self.padded.as_ptr(), stride, end: 0, ..rows }
    }

    /// Without a `place` in the outputs, it leaves the results in `self.sums`.
    ///
    /// # Safety
    /// As for `multiply`. A whole tile's rows are readable, and there is room for each route's sums.
    unsafe fn multiply_strips(
        &mut self,
        simd: S,
        rows: Matrix,
        routes: &[Route],
        place: Option<usize>,
        ahead: &mut Ahead,
    ) {
        if let Some(sweep) = self.kernel.sweeps.get(routes.len() - 1) {
            let Self { rounded, inputs: stride, .. } = *self;
            let sums = self.sums.as_mut_ptr();
            // SAFETY: the caller's promise.
            return unsafe {
                sweep(simd, &Sweep { rows, rounded, stride, routes, sums, place }, ahead)
            };
        }
        let mut panel = MaybeUninit::<Panel<S>>::uninit();
        let pieces = rows.width.div_ceil(PIECE);
        for piece in 0..pieces {
            let width = PIECE.min(rows.width - piece * PIECE);
            let data = rows.data.wrapping_add(piece * self.kernel.piece_bytes);
            let columns = Matrix { data, width, ..rows };
            // SAFETY: the caller's promise.
            unsafe { (self.kernel.unpack)(simd, columns, panel.as_mut_ptr(), ahead) };
            let mut sums = self.sums.as_mut_ptr();
            let mut later = routes;
            for routes in tiles(routes, TOKENS) {
                later = &later[routes.len()..];
                let tile = Tile {
                    panel: panel.as_ptr(),
                    groups: width / GROUP,
                    rounded: self.rounded.wrapping_add(piece * self.inputs),
                    routes,
                    later,
                    sums,
                    is_first: piece == 0,
                    place: place.filter(|_| piece + 1 == pieces),
                };
                // SAFETY: the caller's promise, and that many groups have been unpacked.
                unsafe { self.kernel.tiles[routes.len() - 1](simd, &tile, ahead) };
                sums = sums.wrapping_add(routes.len());
            }
        }
    }
}

/// Writes only the factors that the format has.
///
/// # Safety
/// The matrix holds at most a piece of weights of format `F`, and a whole tile's rows are readable.
unsafe fn unpack<S: Simd, F: Format>(
    simd: S,
    matrix: Matrix,
    panel: *mut Panel<S>,
    ahead: &mut Ahead,
) {
    simd.enter(
        #[inline(always)]
        move || {
            let mut fetching = *ahead;
            for strip in 0..STRIPS {
                let mut to = panel.cast::<Group<S>>().wrapping_add(strip);
                for block in 0..matrix.width / F::WIDTH {
                    let start = matrix.row(strip * S::LANES).wrapping_add(block * F::BYTES);
                    F::unpack(
                        // SAFETY: the caller's promise.
                        unsafe { Blocks::new(simd, start, matrix.stride, F::BYTES) },
                        #[inline(always)]
                        |group| {
                            let group = biased::<S, F::Scheme>(simd, group);
                            // SAFETY: the panel has room for a piece.
                            unsafe {
                                (*to).quants = group.quants;
                                for half in 0..F::Scheme::PARTS {
                                    (*to).scales[half] = group.scales[half];
                                    if F::Scheme::HAS_MINIMUM {
                                        (*to).minima[half] = group.minima[half];
                                    }
                                }
                            }
                            to = to.wrapping_add(STRIPS);
                            fetching.advance(UNPACKING);
                        },
                    );
                }
            }
            *ahead = fetching;
        },
    );
}

#[inline(always)]
fn biased<S: Simd, C: Scheme>(simd: S, mut group: Group<S>) -> Group<S> {
    if C::BITS == 8 {
        for quants in &mut group.quants {
            *quants = simd.xor(*quants, u32::from_le_bytes([S::BIAS; 4]));
        }
    }
    group
}

/// Multiplies each group as soon as it is unpacked, a strip at a time.
///
/// Meanwhile it reads a byte from each line of the next strip, in the order of their addresses.
/// A CPU may drop a request for memory, and a line that is then missed in a strip's own order, across
/// its rows, takes far longer.
///
/// # Safety
/// The sweep has `TOKENS` routes, a whole tile's rows of format `F`, and all else as it says.
unsafe fn sweep<S: Simd, F: Format, const TOKENS: usize>(
    simd: S,
    sweep: &Sweep<'_, S>,
    ahead: &mut Ahead,
) {
    simd.enter(
        #[inline(always)]
        // SAFETY: the caller's promise.
        move || unsafe {
            let Sweep { rows, rounded, stride, routes, place, .. } = *sweep;
            let routes = &routes[..TOKENS];
            let group_bytes = S::LANES * F::BYTES * GROUP / F::WIDTH;
            let mut fetching = *ahead;
            for strip in 0..STRIPS {
                let has_next = rows.row((strip + 2) * S::LANES).addr() <= rows.end;
                let mut upcoming = rows.row((strip + usize::from(has_next)) * S::LANES);
                let mut sums = [[simd.splat(0.0)]; TOKENS];
                for block in 0..rows.width / F::WIDTH {
                    let column = block * F::WIDTH;
                    let mut inputs = [rounded.add(column / PIECE * stride); TOKENS];
                    for (input, route) in inputs.iter_mut().zip(routes) {
                        *input = input.add(route.input);
                    }
                    let start = rows.row(strip * S::LANES).add(block * F::BYTES);
                    let mut index = column % PIECE / GROUP;
                    F::unpack(
                        Blocks::new(simd, start, rows.stride, F::BYTES),
                        #[inline(always)]
                        |group| {
                            let group = [biased::<S, F::Scheme>(simd, group)];
                            add::<S, F::Scheme, TOKENS, 1>(simd, &group, inputs, index, &mut sums);
                            index += 1;
                            fetching.advance(UNPACKING + (LOADING + TOKENS * MULTIPLYING) / STRIPS);
                            for line in 0..group_bytes.div_ceil(LINE) {
                                upcoming.add(line * LINE).read_volatile();
                            }
                            upcoming = upcoming.add(group_bytes);
                        },
                    );
                }
                for (index, (route, [sum])) in routes.iter().zip(sums).enumerate() {
                    let results = match place {
                        Some(place) => route.output.add(place),
                        None => sweep.sums.add(index).cast(),
                    };
                    write(results.add(strip * S::LANES), sum);
                }
            }
            *ahead = fetching;
        },
    );
}

/// # Safety
/// The tile has `TOKENS` routes, and all that it points to is as it says.
unsafe fn tile<S: Simd, C: Scheme, const TOKENS: usize>(
    simd: S,
    tile: &Tile<'_, S>,
    ahead: &mut Ahead,
) {
    simd.enter(
        #[inline(always)]
        // SAFETY: the caller's promise.
        move || unsafe {
            let Tile { panel, groups, rounded, routes, is_first, place, .. } = *tile;
            let routes = &routes[..TOKENS];
            let mut inputs = [rounded; TOKENS];
            for (to, route) in inputs.iter_mut().zip(routes) {
                *to = rounded.add(route.input);
            }
            let mut next = inputs;
            for (to, route) in next.iter_mut().zip(tile.later) {
                *to = rounded.add(route.input);
            }
            let earlier = tile.sums.cast::<[Sums<S>; TOKENS]>();
            let mut fetching = *ahead;
            let mut sums = if is_first { [[simd.splat(0.0); STRIPS]; TOKENS] } else { *earlier };
            for group in 0..groups.min(GROUPS) {
                add::<S, C, TOKENS, STRIPS>(
                    simd,
                    &raw const (*panel)[group],
                    inputs,
                    group,
                    &mut sums,
                );
                // The first group reads from every line of an input.
                if TOKENS > 1 && group < size_of::<Rounded>() / 64 {
                    next.into_iter()
                        .for_each(|input| Hint::First.prefetch(input.addr() + 64 * group));
                }
                fetching.advance(LOADING + TOKENS * MULTIPLYING);
            }
            match place {
                None => *earlier = sums,
                Some(place) => {
                    for (route, sums) in routes.iter().zip(sums) {
                        write(route.output.add(place), sums);
                    }
                }
            }
            *ahead = fetching;
        },
    );
}

/// Adds one group's share to a tile of results.
///
/// # Safety
/// The strips have been unpacked, and the inputs rounded, for this scheme.
#[inline(always)]
unsafe fn add<S: Simd, C: Scheme, const TOKENS: usize, const STRIPS: usize>(
    simd: S,
    strips: *const [Group<S>; STRIPS],
    inputs: [*const Rounded; TOKENS],
    group: usize,
    sums: &mut [[S::Floats; STRIPS]; TOKENS],
) {
    let part = 8 / C::PARTS;
    let run = part.min(simd.dots_at_most(C::BITS));
    let mut dots = [[simd.splat_int(0); STRIPS]; TOKENS];
    let mut runs = dots;
    unrolled!(word in [0, 1, 2, 3, 4, 5, 6, 7] {
        let half = word / part;
        for token in 0..TOKENS {
            // SAFETY: the caller's promise.
            let input = unsafe { &*inputs[token] };
            let origin = if C::IS_FINE { ROUNDER } else { input.origins[group] };
            let offset = input.offsets[half][group];
            for strip in 0..STRIPS {
                let weights = strips.cast::<Group<S>>().wrapping_add(strip);
                let (dot, partial) = (&mut dots[token][strip], &mut runs[token][strip]);
                if word.is_multiple_of(part) {
                    *dot = simd.splat_int(if C::HAS_MINIMUM { origin.to_bits() as i32 } else { offset });
                }
                if word.is_multiple_of(run) {
                    *partial = simd.begin_dot(*dot, C::BITS);
                }
                // SAFETY: the caller's promise.
                let quants = unsafe { (*weights).quants[word] };
                *partial = simd.dot(*partial, quants, simd.splat_int(input.quants[word][group]), C::BITS);
                if (word + 1).is_multiple_of(run) {
                    *dot = simd.end_dot(*dot, *partial, C::BITS);
                }
            }
        }
        if (word + 1).is_multiple_of(part) {
            // SAFETY: the caller's promise.
            unsafe { scale::<S, C, TOKENS, STRIPS>(simd, strips, inputs, [group, half], &dots, sums) };
        }
    });
}

/// Adds the integer sums of a group, or of one half of it, to the results.
///
/// # Safety
/// As for `add`.
#[inline(always)]
unsafe fn scale<S: Simd, C: Scheme, const TOKENS: usize, const STRIPS: usize>(
    simd: S,
    strips: *const [Group<S>; STRIPS],
    inputs: [*const Rounded; TOKENS],
    [group, half]: [usize; 2],
    dots: &[[S::Ints; STRIPS]; TOKENS],
    sums: &mut [[S::Floats; STRIPS]; TOKENS],
) {
    for token in 0..TOKENS {
        // SAFETY: the caller's promise.
        unsafe {
            let origin = simd.splat((*inputs[token]).origins[group]);
            let input_sum = simd.with_bits(simd.splat_int((*inputs[token]).offsets[half][group]));
            for strip in 0..STRIPS {
                let sum = &mut sums[token][strip];
                if C::HAS_MINIMUM {
                    *sum = simd.fma((*strips)[strip].minima[half], input_sum, *sum);
                }
                let dot = simd.with_bits(dots[token][strip]);
                let dot = match C::IS_FINE {
                    true => simd.mul(simd.sub(dot, simd.splat(ROUNDER)), origin),
                    false => simd.sub(dot, origin),
                };
                *sum = simd.fma(dot, (*strips)[strip].scales[half], *sum);
            }
        }
    }
}
