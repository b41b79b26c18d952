//! Imports go one way, as `docs/architecture.md` draws them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use syn::{Item, Type, UseTree, Visibility};

use crate::support::files;

type ModulePath = Vec<String>;

/// One file of `src/`, without its tests.
struct Module {
    source: String,
    items: Vec<Item>,
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn modules() -> BTreeMap<ModulePath, Module> {
    let read = |file: &Path| {
        let name = file.strip_prefix(root().join("src")).unwrap().to_str()?.strip_suffix(".rs")?;
        let path = name.trim_end_matches("/mod").split('/').map(String::from).collect();
        let source = std::fs::read_to_string(file).unwrap();
        let items = syn::parse_file(&source).unwrap().items;
        (!name.contains("tests") && !name.contains("fuzz"))
            .then_some((path, Module { source, items }))
    };
    files(&root().join("src")).iter().filter_map(|file| read(file)).collect()
}

/// The absolute paths in a module's `use` items: those that it re-exports, or the others.
fn uses(at: &ModulePath, module: &Module, exported: bool) -> Vec<ModulePath> {
    fn flatten(tree: &UseTree, mut path: ModulePath) -> Vec<ModulePath> {
        match tree {
            UseTree::Path(step) => {
                match step.ident.to_string().as_str() {
                    "crate" => path.clear(),
                    "super" => drop(path.pop()),
                    "self" => {}
                    name => path.push(name.into()),
                }
                flatten(&step.tree, path)
            }
            UseTree::Group(group) => {
                group.items.iter().flat_map(|it| flatten(it, path.clone())).collect()
            }
            UseTree::Name(name) => vec![[path, vec![name.ident.to_string()]].concat()],
            UseTree::Rename(name) => vec![[path, vec![name.ident.to_string()]].concat()],
            UseTree::Glob(_) => vec![[path, vec!["*".into()]].concat()],
        }
    }
    let trees = module.items.iter().filter_map(|item| match item {
        Item::Use(it) if exported != matches!(it.vis, Visibility::Inherited) => Some(&it.tree),
        _ => None,
    });
    trees.flat_map(|tree| flatten(tree, at.clone())).collect()
}

/// The file that defines what `path` names, behind any re-exports. None for another crate's.
fn definer(all: &BTreeMap<ModulePath, Module>, path: &[String]) -> ModulePath {
    let depth = (1..=path.len()).rfind(|&depth| all.contains_key(&path[..depth])).unwrap_or(0);
    let (at, Some(name)) = (path[..depth].to_vec(), path.get(depth)) else { return path.to_vec() };
    let exports = all.get(&at).map_or(Vec::new(), |module| uses(&at, module, true));
    let export = exports.iter().find(|export| match export.split_last().unwrap() {
        (last, from) if last == "*" => {
            all.get(from).is_some_and(|it| it.source.contains(&format!(" {name}")))
        }
        (last, _) => last == name,
    });
    export.filter(|export| *export != path).map_or(at, |export| definer(all, export))
}

/// For each file, the other files that it imports from.
fn imports(all: &BTreeMap<ModulePath, Module>) -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
    let of = |(at, module)| {
        let definers = uses(at, module, false).into_iter().map(|path| definer(all, &path));
        (at.clone(), definers.filter(|it| it != at && all.contains_key(it)).collect())
    };
    all.iter().map(of).collect()
}

#[test]
fn a_module_imports_only_from_the_rows_below_it() {
    let manual = std::fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let section = manual.split("\n## ").find(|it| it.starts_with("Modules")).unwrap();
    let table = section.lines().filter_map(|line| line.strip_prefix("| `")?.split('|').next());
    let rows: HashMap<&str, usize> = table
        .enumerate()
        .flat_map(|(row, names)| names.split('`').step_by(2).map(move |name| (name, row)))
        .collect();

    let mut checked = 0;
    for (path, module) in modules() {
        let (source, used) = (&module.source, uses(&path, &module, false));
        let Some(&row) = rows.get(path[0].as_str()) else { continue };
        for (other, &below) in rows.iter().filter(|(other, _)| **other != path[0]) {
            if source.contains(&format!("crate::{other}::"))
                || used.iter().any(|it| it[0] == *other)
            {
                assert!(below > row, "{path:?} imports {other}");
                checked += 1;
            }
        }

        assert!(path[0] == "http" || !source.contains("axum::"), "{path:?} knows axum");
        let may_be_unsafe = ["engine", "sys"].contains(&path[0].as_str());
        assert!(may_be_unsafe || !source.contains("unsafe_code"), "{path:?} allows unsafe");
    }
    assert!(checked > 100, "only {checked} imports were seen");
}

#[test]
fn the_files_of_the_store_and_the_service_import_each_other_in_no_circle() {
    let mut left = imports(&modules());
    left.retain(|path, _| ["store", "service"].contains(&path[0].as_str()));
    assert!(left.values().flatten().count() > 300);
    // Files that import none of those left can be in no circle.
    while let Some(leaf) = left.keys().find(|it| left[*it].iter().all(|to| !left.contains_key(to)))
    {
        left.remove(&leaf.clone());
    }
    let mut walk = Vec::from_iter(left.keys().next());
    while let Some(&last) = walk.last() {
        let next = left[last].iter().find(|it| left.contains_key(*it)).unwrap();
        assert!(!walk.contains(&next), "{walk:?} leads back to {next:?}");
        walk.push(next);
    }
}

#[test]
fn a_types_own_methods_are_in_the_folder_that_defines_it() {
    let (all, mut checked) = (modules(), 0);
    let folder = |path: &ModulePath| {
        let is_folder = root().join("src").join(path.join("/")).join("mod.rs").exists();
        path[..path.len() - usize::from(!is_folder)].to_vec()
    };
    for (at, module) in &all {
        for item in &module.items {
            if let Item::Impl(block) = item
                && let (None, Type::Path(own)) = (&block.trait_, &*block.self_ty)
                && let name = own.path.segments[0].ident.to_string()
                && let Some(import) =
                    uses(at, module, false).iter().find(|it| it.last() == Some(&name))
            {
                assert_eq!(folder(&definer(&all, import)), folder(at), "{at:?} adds to {name}");
                checked += 1;
            }
        }
    }
    assert!(checked > 10);
}

#[test]
fn one_file_chooses_the_source_of_truth() {
    let all = modules();
    let knows = |(at, from): &(ModulePath, BTreeSet<ModulePath>)| {
        let is_source =
            |it: &ModulePath| it.len() > 1 && ["replica", "standalone"].contains(&&*it[1]);
        let asks = from.iter().any(is_source) || all[at].source.contains(".remote");
        asks && !is_source(at) && ["store", "service"].contains(&at[0].as_str())
    };
    let choosers: Vec<_> =
        imports(&all).into_iter().filter(knows).map(|it| it.0.join("/")).collect();
    assert_eq!(choosers, ["store/open"]);
}
