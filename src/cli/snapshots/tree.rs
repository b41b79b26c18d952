//! Draws a conversation's turns. The main line runs straight down, so a long one stays narrow.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::show;
use crate::cli::terminal::{cell, table};

type Row = [String; 5];

struct Tree<'a> {
    /// By the `state_id` of their parent.
    children: HashMap<&'a Value, Vec<&'a Value>>,
    /// By the `state_id` that they began at.
    forks: HashMap<&'a Value, Vec<&'a Value>>,
    main_line: HashSet<&'a Value>,
    rows: Vec<Row>,
}

/// `turns` come from `/list_turns`, and `forks` from `/list_snapshots`.
pub fn draw(turns: &[Value], forks: &[Value]) -> String {
    let by_id: HashMap<_, _> = turns.iter().map(|turn| (&turn["state_id"], turn)).collect();
    let head = turns.iter().find(|turn| turn["head"] == true);
    let main_line = std::iter::successors(head, |turn| by_id.get(&turn["parent"]).copied());
    let mut tree = Tree {
        children: group(turns, "parent"),
        forks: group(forks, "state_id"),
        main_line: main_line.take(turns.len()).map(|turn| &turn["state_id"]).collect(),
        rows: Vec::new(),
    };
    for root in tree.children.remove(&Value::Null).unwrap_or_default() {
        tree.line(root, "", "");
    }
    // The turns that these began at have been deleted.
    let strays = forks.iter().filter(|fork| tree.forks.contains_key(&fork["state_id"]));
    tree.rows.extend(strays.map(|fork| fork_row(fork, "")));
    if tree.rows.is_empty() { "no turns".to_owned() } else { table(tree.rows) }
}

fn group<'a>(items: &'a [Value], field: &str) -> HashMap<&'a Value, Vec<&'a Value>> {
    let mut groups: HashMap<_, Vec<_>> = HashMap::new();
    for item in items {
        groups.entry(&item[field]).or_default().push(item);
    }
    groups
}

fn turn_row(turn: &Value, prefix: &str) -> Row {
    let flags = ["head", "saved", "rewritten"].into_iter().filter(|flag| turn[flag] == true);
    let branches =
        show::items(&turn["branches"]).iter().map(|name| format!("branch {}", cell(name)));
    let excerpt = turn["excerpt"].as_str().filter(|text| !text.is_empty());
    [
        format!("{prefix}* turn {}", cell(&turn["turn_number"])),
        format!("{} tokens", cell(&turn["token_count"])),
        show::time(&turn["timestamp"]),
        Vec::from_iter(flags.map(str::to_owned).chain(branches)).join(", "),
        excerpt.map(|text| cell(&format!("{text:?}").into())).unwrap_or_default(),
    ]
}

fn fork_row(fork: &Value, prefix: &str) -> Row {
    let mut row = Row::default();
    row[0] = format!("{prefix}* fork {}", cell(&fork["conversation_id"]));
    row
}

impl<'a> Tree<'a> {
    /// Draws `first` and its descendants. `joint` comes before it, and `margin` before the rest.
    fn line(&mut self, first: &'a Value, joint: &str, margin: &str) {
        let mut next = Some((first, joint));
        while let Some((turn, prefix)) = next {
            self.rows.push(turn_row(turn, prefix));
            let forks = self.forks.remove(&turn["state_id"]).unwrap_or_default();
            let mut aside = self.children.remove(&turn["state_id"]).unwrap_or_default();
            aside.sort_by_key(|child| self.main_line.contains(&child["state_id"]));
            next = aside.pop().map(|child| (child, margin));

            let count = forks.len() + aside.len();
            for (position, item) in forks.iter().chain(&aside).enumerate() {
                let goes_on = next.is_some() || position + 1 < count;
                let (joint, below) = if goes_on { ("├─", "│ ") } else { ("└─", "  ") };
                let joint = format!("{margin}{joint}");
                match position < forks.len() {
                    true => self.rows.push(fork_row(item, &joint)),
                    false => self.line(item, &joint, &format!("{margin}{below}")),
                }
            }
        }
    }
}

#[test]
fn the_main_line_runs_down_and_the_roads_not_taken_go_aside() {
    use serde_json::json;

    let parents = [None, Some(1), Some(2), Some(1), Some(4), Some(4)];
    let turn = |(number, parent): (u32, Option<u32>)| {
        json!({
            "state_id": number, "parent": parent, "turn_number": number, "token_count": 9,
            "timestamp": 0.5, "head": number == 3, "branches": Vec::from_iter((number == 5).then_some("idea")),
        })
    };
    let turns = Vec::from_iter((1..).zip(parents).map(turn));
    let forks =
        [json!({"conversation_id": "copy", "state_id": 3}), json!({"conversation_id": "old"})];
    insta::assert_snapshot!(draw(&turns, &forks), @r"
    * turn 1       9 tokens  1970-01-01T00:00:00Z
    ├─* turn 4     9 tokens  1970-01-01T00:00:00Z
    │ ├─* turn 5   9 tokens  1970-01-01T00:00:00Z  branch idea
    │ * turn 6     9 tokens  1970-01-01T00:00:00Z
    * turn 2       9 tokens  1970-01-01T00:00:00Z
    * turn 3       9 tokens  1970-01-01T00:00:00Z  head
    └─* fork copy
    * fork old
    ");
}
