//! A file that is not served, and why.

use std::path::{Path, PathBuf};

use crate::model::Printable;
use crate::source::spec::Problem;

/// A refused file. It prints one line for each problem, in the form that compilers use and editors follow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.lines().collect::<Vec<_>>().join("\n"))]
pub struct Refused {
    pub file: PathBuf,
    pub problems: Vec<Problem>,
}

impl Refused {
    pub fn new(file: &Path, problems: impl IntoIterator<Item = Problem>) -> Self {
        let mut problems: Vec<_> = problems.into_iter().collect();
        problems.sort_by_key(|problem| problem.position);
        Self { file: file.to_owned(), problems }
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.problems.iter().map(|Problem { position, route, cause, remedy }| {
            let place = position.map(|at| format!(":{}:{}", at.line, at.column)).unwrap_or_default();
            let field = if route.0.is_empty() { String::new() } else { format!("{route}: ") };
            let remedy = if remedy.is_empty() { String::new() } else { format!("; {remedy}") };
            Printable(&format!("{}{place}: {field}{cause}{remedy}", self.file.display())).to_string()
        })
    }
}
