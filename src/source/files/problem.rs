//! What is wrong with a file: where, why, and what to do about it.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::model::Printable;

/// Lines and columns count from 1, as editors do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub line: usize,
    pub column: usize,
}

impl Position {
    pub const START: Self = Self { line: 1, column: 1 };

    pub fn after(self, text: &str) -> Self {
        match text.rsplit_once('\n') {
            Some((_, last)) => Self { line: self.line + text.matches('\n').count(), column: last.chars().count() + 1 },
            None => Self { column: self.column + text.chars().count(), ..self },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub position: Option<Position>,
    /// The field, such as `pools[0].name`; empty for the file as a whole.
    pub field: String,
    pub cause: String,
    pub remedy: String,
}

impl Problem {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { position: None, field: String::new(), cause: cause.into(), remedy: remedy.into() }
    }

    pub fn at(self, position: Position) -> Self {
        Self { position: Some(position), ..self }
    }

    pub fn in_field(self, field: &impl fmt::Display) -> Self {
        Self { field: field.to_string(), ..self }
    }
}

/// A refused file. It prints one line for each problem, in the form that compilers use and editors follow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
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
        self.problems.iter().map(|Problem { position, field, cause, remedy }| {
            let place = position.map(|at| format!(":{}:{}", at.line, at.column)).unwrap_or_default();
            let field = if field.is_empty() { String::new() } else { format!("{field}: ") };
            let remedy = if remedy.is_empty() { String::new() } else { format!("; {remedy}") };
            Printable(&format!("{}{place}: {field}{cause}{remedy}", self.file.display())).to_string()
        })
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines().collect::<Vec<_>>().join("\n"))
    }
}
