//! A schema's regular expression, through to what a grammar is given. The one part is the pattern.

use crate::prompt::schema::pattern::{exact, unanchored};

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    [r#"^\d{2,3}-(?:ab|"\w+)*$"#, r"[^\s&地-天]?.\\"].map(|it| vec![it.into()]).into()
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [pattern] = parts else { return false };
    let Ok(pattern) = str::from_utf8(pattern) else { return false };
    let Ok(exact) = exact(pattern) else { return false };
    // A grammar's terminal has no anchors, and nothing of the caller's can close its group.
    let parsed =
        regex_syntax::ParserBuilder::new().nest_limit(1000).build().parse(unanchored(&exact));
    assert!(parsed.unwrap().properties().look_set().is_empty(), "{exact}");
    true
}
