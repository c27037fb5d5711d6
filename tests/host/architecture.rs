//! The code has the shape that `docs/architecture.md` and `CONTRIBUTING.md` describe.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

/// The text of each source file under a directory, by its path in the project. Tests are left out.
fn sources(directory: &str) -> BTreeMap<PathBuf, String> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(Path::new(PROJECT).join(directory)).unwrap() {
        let path = Path::new(directory).join(entry.unwrap().file_name());
        let (whole, stem) = (Path::new(PROJECT).join(&path), path.file_stem().unwrap());
        if ["tests", "fixtures", "example", "snapshots", "__pycache__"].iter().any(|name| stem == *name) {
            continue;
        }
        if whole.is_dir() {
            found.extend(sources(path.to_str().unwrap()));
        } else {
            let text = fs::read_to_string(whole).unwrap();
            found.insert(path, text.split("mod tests {").next().unwrap().to_owned());
        }
    }
    found
}

/// `src/net/plan/mod.rs` is `["net", "plan"]`.
fn module_of(path: &Path) -> Vec<String> {
    let parts = path.with_extension("");
    parts.iter().skip(1).filter(|part| *part != "mod").map(|part| part.to_str().unwrap().to_owned()).collect()
}

/// Every path that starts with `crate::` or `super::`, from the crate's root and as far as its first braces.
fn imports(module: &[String], text: &str) -> Vec<Vec<String>> {
    let code: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.join("\n");
    let mut found = Vec::new();
    for (start, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        let is_path = |c: char| c.is_alphanumeric() || "_:".contains(c);
        if code[..start].ends_with(is_path) {
            continue;
        }
        let (path, rest) = code[start..].split_at(code[start..].find(|c| !is_path(c)).unwrap());
        let mut base = module.to_vec();
        for part in path.split("::").filter(|part| !part.is_empty()) {
            match part {
                "crate" => base.clear(),
                "super" => drop(base.pop()),
                _ => base.push(part.to_owned()),
            }
        }
        let names = rest.strip_prefix('{').map_or("", |rest| rest.split('}').next().unwrap()).split(',');
        let names = names.map(|name| name.trim().split([':', ' ']).next().unwrap().to_owned());
        found.extend(names.map(|name| [base.clone(), vec![name]].concat()));
    }
    found
}

#[test]
fn each_module_uses_exactly_what_the_table_says() {
    let page = fs::read_to_string(Path::new(PROJECT).join("docs/architecture.md")).unwrap();
    let table = page.split_once("| Under `src/` |").unwrap().1.split("\n\n").next().unwrap();
    let names = |cell: &str| -> BTreeSet<String> {
        cell.split(',').map(|name| name.trim_matches([' ', '`', '/']).trim_end_matches(".rs").to_owned()).collect()
    };
    let rows: Vec<Vec<&str>> = table.lines().skip(2).map(|row| row.split('|').collect()).collect();
    let (helpers, rows): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row[2].contains("any module may use"));
    let helpers = names(helpers[0][1]);
    let mut documented = BTreeMap::from_iter(helpers.iter().map(|helper| (helper.clone(), BTreeSet::new())));
    for row in rows {
        let used: BTreeSet<_> = names(row[3]).into_iter().filter(|name| name != "nothing").collect();
        documented.extend(names(row[1]).into_iter().map(|module| (module, used.clone())));
    }

    let mut actual = BTreeMap::<String, BTreeSet<String>>::new();
    for (path, text) in sources("src").iter().filter(|(path, _)| *path != Path::new("src/main.rs")) {
        let module = module_of(path);
        let used = imports(&module, text).into_iter().map(|import| import[0].clone());
        actual
            .entry(module[0].clone())
            .or_default()
            .extend(used.filter(|it| *it != module[0] && !helpers.contains(it)));
    }
    assert_eq!(actual, documented);
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let sources = sources("src");
    let modules: BTreeSet<_> = sources.keys().map(|path| module_of(path)).collect();
    // An import counts between the two siblings where the paths part. A parent and its child are one module.
    let mut edges = BTreeSet::new();
    for (path, text) in &sources {
        let from = module_of(path);
        for to in imports(&from, text) {
            let parting = from.iter().zip(&to).position(|(ours, theirs)| ours != theirs);
            if let Some(depth) = parting.filter(|depth| modules.contains(&to[..=*depth])) {
                edges.insert((from[..=depth].join("::"), to[..=depth].join("::")));
            }
        }
    }
    assert!(edges.contains(&("udp::ruleset".to_owned(), "udp::inventory".to_owned())), "no imports were found");
    // What is on no circle falls away from the ends.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| before.iter().any(|edge| edge.0 == *to) && before.iter().any(|edge| edge.1 == *from));
        if edges == before {
            break;
        }
    }
    assert_eq!(edges, BTreeSet::new());
}

#[test]
fn a_listener_field_lives_in_at_most_five_source_files() {
    let sources = ["src", "templates", "octavia-provider/octavia_haproxy_ns"].map(sources);
    for word in ["tcp_inspect", "client_data"] {
        let files: Vec<_> =
            sources.iter().flatten().filter(|(_, text)| text.contains(word)).map(|(path, _)| path).collect();
        assert!((2..=5).contains(&files.len()), "{word} is in {files:?}");
    }
}
