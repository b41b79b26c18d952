//! Imports go one way, as `docs/architecture.md` draws them.

use std::collections::HashMap;
use std::path::Path;

use crate::support::files;

/// The modules that `source` names after `crate::`, alone or in braces.
fn imports(source: &str) -> Vec<&str> {
    fn word(text: &str) -> &str {
        text.trim_start().split(|c: char| !c.is_alphanumeric()).next().unwrap()
    }
    let paths = source.split("crate::").skip(1);
    paths
        .flat_map(|path| match path.strip_prefix('{') {
            Some(group) => group[..group.find(';').unwrap()].split(',').map(word).collect(),
            None => vec![word(path)],
        })
        .collect()
}

#[test]
fn a_module_imports_only_from_the_rows_below_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manual = std::fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let table = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split('|').next());
    let rows: HashMap<&str, usize> = table
        .enumerate()
        .flat_map(|(row, names)| names.split('`').step_by(2).map(move |name| (name, row)))
        .collect();

    let mut checked = 0;
    for file in files(&root.join("src")) {
        let path = file.strip_prefix(root.join("src")).unwrap().to_str().unwrap();
        let (Some((module, _)), true) = (path.split_once('/'), path.ends_with(".rs")) else {
            continue;
        };
        let source = std::fs::read_to_string(&file).unwrap();
        for import in imports(&source)
            .into_iter()
            .filter(|import| *import != module && rows.contains_key(import))
        {
            assert!(rows[import] > rows[module], "{path} imports {import}");
            checked += 1;
        }
        let is_test = path.contains("tests");
        assert!(module == "http" || is_test || !source.contains("axum::"), "{path} knows axum");
        assert!(
            ["engine", "sys"].contains(&module) || !source.contains("unsafe_code"),
            "{path} allows unsafe"
        );
    }
    assert!(checked > 100, "only {checked} imports were seen");
}
