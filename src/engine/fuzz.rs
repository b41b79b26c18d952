//! A schema's regular expression, through to what the engine is given. The one part is the pattern.

use serde_json::json;

use super::pattern::simplify_patterns;

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    [r#"^\d{2,3}-(?:ab|"\w+)*$"#, r"[^\s&地-天]?.\\"].map(|it| vec![it.into()]).into()
}

pub fn run(parts: &[&[u8]]) -> bool {
    let [pattern] = parts else { return false };
    let Ok(pattern) = str::from_utf8(pattern) else { return false };
    let mut schema = json!({"pattern": pattern});
    simplify_patterns(&mut schema, &mut 0);
    let simple = schema["pattern"].as_str().unwrap();
    if simple == pattern {
        return false;
    }
    // No character of the caller's is left as it was written, so none can be syntax to the engine.
    let inner = simple.strip_prefix('^').and_then(|it| it.strip_suffix('$')).unwrap();
    assert!(
        inner.chars().all(|c| c.is_ascii_hexdigit() || r"\Ux[-](|){,}?*".contains(c)),
        "{inner}"
    );
    assert!(simple.len() <= 200 * (pattern.len() + 2), "it grew to {} bytes", simple.len());
    true
}
