//! Draws a conversation's ancestry. Turns run straight down, so a long one stays narrow. Each
//! snapshot is drawn exactly once, even though ids are callers' labels and may repeat or form loops.

use std::collections::HashMap;

use serde_json::Value;

use super::show;
use crate::cli::terminal::{cell, table};

struct Tree<'a> {
    snapshots: &'a [Value],
    children: Vec<Vec<usize>>,
    drawn: Vec<bool>,
    rows: Vec<[String; 5]>,
}

pub fn draw(snapshots: &[Value]) -> String {
    if snapshots.is_empty() {
        return show::NO_SNAPSHOTS.to_owned();
    }
    let count = snapshots.len();
    let by_id: HashMap<_, _> = snapshots
        .iter()
        .map(|s| &s["snapshot_id"])
        .zip(0..)
        .filter(|(id, _)| !id.is_null())
        .collect();
    let mut children = vec![Vec::new(); count];
    let mut roots = Vec::new();
    for (index, snapshot) in snapshots.iter().enumerate() {
        match by_id.get(&snapshot["parent_snapshot"]) {
            Some(&parent) => children[parent].push(index),
            None => roots.push(index),
        }
    }
    let mut tree = Tree { snapshots, children, drawn: vec![false; count], rows: Vec::new() };
    // What no root reaches is part of a loop.
    for root in roots.into_iter().chain(0..count) {
        if tree.drawn[root] {
            continue;
        }
        if !tree.rows.is_empty() {
            tree.rows.push(Default::default());
        }
        let first_row = tree.rows.len();
        tree.line(root, "", "");
        if let parent @ Value::String(_) = &snapshots[root]["parent_snapshot"] {
            let marks = &mut tree.rows[first_row][3];
            *marks = format!("from {} {marks}", cell(parent));
        }
    }
    table(tree.rows)
}

impl Tree<'_> {
    /// Draws `first` and its descendants. `joint` comes before it, and `margin` before the rest.
    fn line(&mut self, first: usize, joint: &str, margin: &str) {
        let (mut next, mut prefix) = (Some(first), joint);
        while let Some(index) = next {
            self.drawn[index] = true;
            let snapshot = &self.snapshots[index];
            let title =
                snapshot["title"].as_str().map_or_else(|| show::selector(snapshot), str::to_owned);
            let mut row = [
                format!("{prefix}* {title}"),
                format!("{} tokens", cell(&snapshot["token_count"])),
                show::time(&snapshot["timestamp"]),
                show::marks(snapshot),
                show::excerpt(&snapshot["said"]),
            ];
            if snapshot["token_count"].is_null() {
                row[1..].fill(String::new());
            }
            self.rows.push(row);

            let mut aside = std::mem::take(&mut self.children[index]);
            aside.retain(|&child| !self.drawn[child]);
            let last_turn =
                aside.iter().rposition(|&c| !self.snapshots[c]["turn_number"].is_null());
            next = last_turn.map(|position| aside.remove(position));
            for (position, &child) in aside.iter().enumerate() {
                let goes_on = next.is_some() || position + 1 < aside.len();
                let (joint, below) = if goes_on { ("├─", "│ ") } else { ("└─", "  ") };
                self.line(child, &format!("{margin}{joint}"), &format!("{margin}{below}"));
            }
            prefix = margin;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each snapshot is its id and its parent's. An id that is a number is a turn.
    fn drawn(snapshots: &[(&str, Option<&str>)]) -> String {
        let records = snapshots.iter().map(|&(id, parent)| {
            let turn = id.parse::<u32>().ok();
            json!({
                "snapshot_id": id, "parent_snapshot": parent, "token_count": 9, "timestamp": 0.5,
                "turn_number": turn, "branch_name": turn.is_none().then_some(id),
            })
        });
        draw(&records.collect::<Vec<_>>())
    }

    #[test]
    fn turns_run_down_and_the_roads_not_taken_go_aside() {
        let tree = drawn(&[
            ("1", Some("origin")),
            ("2", Some("1")),
            ("3", Some("2")),
            ("4", Some("1")),
            ("5", Some("4")),
            ("idea", Some("2")),
            ("final", Some("5")),
        ]);
        insta::assert_snapshot!(tree, @r"
        * turn 1           9 tokens  1970-01-01T00:00:00Z  from origin
        ├─* turn 2         9 tokens  1970-01-01T00:00:00Z
        │ ├─* branch idea  9 tokens  1970-01-01T00:00:00Z
        │ * turn 3         9 tokens  1970-01-01T00:00:00Z
        * turn 4           9 tokens  1970-01-01T00:00:00Z
        * turn 5           9 tokens  1970-01-01T00:00:00Z
        └─* branch final   9 tokens  1970-01-01T00:00:00Z
        ");
    }

    #[test]
    fn labels_that_loop_or_repeat_are_each_drawn_once() {
        let tree = drawn(&[("1", Some("2")), ("2", Some("1")), ("3", Some("3")), ("3", None)]);
        assert_eq!(tree.matches('*').count(), 4, "{tree}");
    }
}
