//! Which input goes through which matrix, and where its result belongs.

use crate::engine::kernels::node::{Node, counts, floats, optional_source, row, source};

/// One input's way through one matrix.
#[derive(Clone, Copy)]
pub struct Route {
    pub weights: *const u8,
    /// Which row of the inputs it is.
    pub input: usize,
    pub output: *mut f32,
}

/// A route for each row of the results. Those of one matrix lie together.
///
/// # Safety
/// The nodes are products whose sources have been computed.
pub unsafe fn routes(nodes: impl Iterator<Item = Node>) -> Vec<Route> {
    let mut routes = Vec::new();
    for node in nodes {
        let start = routes.len();
        // SAFETY: the caller's promise.
        unsafe { add_routes(node, &mut routes) };
        routes[start..].sort_by_key(|route| route.weights);
    }
    routes
}

unsafe fn add_routes(node: Node, routes: &mut Vec<Route>) {
    let (weights, inputs) = (source(node, 0), source(node, 1));
    let [across, down, deep] = counts(node);
    let [_, matrices, stacks] = counts(weights);
    routes.reserve(across * down * deep);
    for (b, c) in (0..deep).flat_map(|c| (0..down).map(move |b| (b, c))) {
        let Some(choices) = optional_source(node, 2) else {
            let weights = row(weights, [0, b / (down / matrices), c / (deep / stacks)]);
            routes.extend((0..across).map(|a| Route {
                weights,
                input: (c * down + b) * across + a,
                output: floats(node, [a, b, c]),
            }));
            continue;
        };
        // Token `b` goes through `across` experts, with one input for all or one for each.
        let inputs_each = counts(inputs)[0];
        for a in 0..across {
            // SAFETY: the choices are 32-bit integers, one for each row of the result.
            let expert = unsafe { *row(choices, [b, 0, 0]).add(a * choices.nb[0]).cast::<u32>() };
            assert!((expert as usize) < matrices, "the model chose an expert that it lacks");
            routes.push(Route {
                weights: row(weights, [0, expert as usize, 0]),
                input: b * inputs_each + a % inputs_each,
                output: floats(node, [a, b, 0]),
            });
        }
    }
}

/// Cuts the routes into as few tiles of at most `most` as can be, of nearly equal sizes.
pub fn tiles(routes: &[Route], most: usize) -> std::slice::Chunks<'_, Route> {
    routes.chunks(routes.len().div_ceil(routes.len().div_ceil(most)))
}
