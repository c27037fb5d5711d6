//! `docs/features.md` claims only what a test shows.

use std::fs;
use std::path::Path;

#[test]
fn each_supported_feature_names_a_test_that_exists_and_the_totals_add_up() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/features.md")).unwrap();
    let (summary, matrix) = page.split_once("## The matrix").unwrap();
    let cells = |line: &'_ str| line.split('|').skip(1).map(|cell| cell.trim_matches([' ', '`']).to_owned()).collect();
    let rows: Vec<Vec<String>> = matrix.lines().filter(|line| line.starts_with("| `")).map(cells).collect();
    assert_eq!(rows.len(), 142);

    for row in rows.iter().filter(|row| row[3] != "no" || row[4] != "no") {
        let (file, name) = row[5].split_once("::").unwrap_or_else(|| panic!("{} names no test", row[0]));
        let (path, definition) = if file.ends_with(".py") {
            (format!("tests/octavia/{file}"), format!("\ndef {name}("))
        } else {
            (format!("tests/host/{file}.rs"), format!("#[test]\nfn {name}("))
        };
        let source = fs::read_to_string(root.join(&path)).unwrap_or_default();
        let runs_on_each_haproxy = source.contains(&format!("\non_each_haproxy!({name});"));
        assert!(
            source.contains(&definition) || runs_on_each_haproxy,
            "{path} has no test {name}, which docs/features.md names for {}",
            row[0]
        );
    }

    for rating in ["yes", "partial", "no", "n/a"] {
        let counts = [1, 2, 3, 4].map(|column| rows.iter().filter(|row| row[column] == rating).count().to_string());
        let line = format!("| {rating} | {} |", counts.join(" | "));
        assert!(summary.contains(&line), "the totals should have {line}");
    }
}
