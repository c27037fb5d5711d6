//! From files to the text of one option: the last assignment wins, then `$name` is substituted.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};

use super::ini::{self, Assignment};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_VALUE_BYTES: usize = 64 << 10;
/// The most `$name` references that are followed for one option, which also stops a cycle of them.
const MAX_SUBSTITUTIONS: u32 = 100;
const UNKNOWN_REFERENCE: &str = "a `$` is followed by a name that is not an option; write `$$` for a dollar sign";

/// A section, and an option's name in it.
pub type Name = (&'static str, &'static str);

/// An option that the agent reads.
pub struct Spec {
    pub section: &'static str,
    pub name: &'static str,
    pub default: &'static str,
    #[cfg(test)]
    pub help: &'static [&'static str],
}

impl Spec {
    pub fn is(&self, section: &str, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name) && self.section.eq_ignore_ascii_case(section)
    }
}

/// Every assignment of every file, in the order read.
pub struct Assignments {
    options: Vec<Spec>,
    /// Older names, each with its present one.
    former_names: &'static [(Name, Name)],
    pub all: Vec<Assignment>,
}

impl Assignments {
    pub fn new(options: Vec<Spec>, former_names: &'static [(Name, Name)]) -> Self {
        Self { options, former_names, all: Vec::new() }
    }

    /// Adds a file, or the `*.conf` files of a directory in the order of their names.
    pub fn add_path(&mut self, path: &Path) -> Result<()> {
        if !path.is_dir() {
            return self.add_file(path);
        }
        let mut files: Vec<PathBuf> = fs::read_dir(path)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .with_context(|| format!("cannot list {}", path.display()))?;
        files.retain(|file| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            name.ends_with(".conf") && !name.starts_with('.')
        });
        files.sort();
        files.iter().try_for_each(|file| self.add_file(file))
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is larger than {} MiB", path.display(), MAX_FILE_BYTES >> 20);
        self.add_content(path, &bytes)
    }

    pub fn add_content(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        // This follows a byte-order mark, UTF-16's too. A bad byte becomes U+FFFD, which is harmless in a comment.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        for mut assignment in ini::parse(&path.to_string_lossy(), &text)? {
            if let Some((_, (section, name))) = self.former_names.iter().find(|(old, _)| assignment.is(old.0, old.1)) {
                (assignment.section, assignment.name) = (section.to_ascii_lowercase(), (*name).to_owned());
            }
            self.all.push(assignment);
        }
        Ok(())
    }

    pub fn last(&self, section: &str, name: &str) -> Option<&Assignment> {
        self.all.iter().rfind(|assignment| assignment.is(section, name))
    }

    /// The typed value of one of our options.
    pub fn value<T>(&self, section: &str, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
        let mut written = self.written_or_default(section, name).unwrap_or_default();
        // To oslo an option with no value is not set. Where that means nothing of its own, the default stands.
        if written.is_empty() && parse("").is_err() {
            written = self.default(section, name).unwrap_or_default();
        }
        let text = self.substituted(section, name, written, &mut { MAX_SUBSTITUTIONS })?;
        parse(&text).map_err(|cause| self.error(section, name, &cause))
    }

    fn error(&self, section: &str, name: &str, cause: &str) -> Error {
        match self.last(section, name) {
            Some(assignment) => anyhow!("{}: [{section}] {name}: {cause}", assignment.place),
            None => anyhow!("[{section}] {name}: {cause}"),
        }
    }

    fn written_or_default(&self, section: &str, name: &str) -> Option<&str> {
        let written = self.last(section, name).map(|assignment| assignment.value.as_str());
        written.or_else(|| self.default(section, name))
    }

    fn default(&self, section: &str, name: &str) -> Option<&str> {
        self.options.iter().find(|spec| spec.is(section, name)).map(|spec| spec.default)
    }

    /// An option's text with its `$` references replaced. A fault in an option that it refers to is reported there.
    fn substituted(&self, section: &str, name: &str, written: &str, budget: &mut u32) -> Result<String> {
        let error = |cause: &str| self.error(section, name, cause);
        let text = written.replace("\\$", "$$");
        if text.contains('\n') {
            return Err(error("an indented line below continues its value; remove the indentation"));
        }
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(error("the value is not UTF-8 text; save the file as UTF-8"));
        }
        let mut result = String::new();
        let mut rest = text.as_str();
        while let Some((before, after)) = rest.split_once('$') {
            result.push_str(before);
            let Some((reference, after)) = split_reference(after) else {
                result.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            };
            *budget = budget.checked_sub(1).ok_or_else(|| error("its `$` references form a cycle, or are too many"))?;
            let candidates =
                reference.split_once('.').map_or([(section, reference), ("DEFAULT", reference)], |one| [one; 2]);
            // The error does not quote the unknown name, which is most often the tail of a password.
            let (section, name, written) = candidates
                .into_iter()
                .find_map(|(section, name)| Some((section, name, self.written_or_default(section, name)?)))
                .ok_or_else(|| error(UNKNOWN_REFERENCE))?;
            result.push_str(&self.substituted(section, name, written, budget)?);
            rest = after;
        }
        result.push_str(rest);
        if result.len() > MAX_VALUE_BYTES {
            return Err(error(&format!("the value is longer than {} KiB", MAX_VALUE_BYTES >> 10)));
        }
        Ok(result)
    }
}

/// Splits what follows a `$` into the `name` or `{name}` that it starts with, and the rest.
fn split_reference(text: &str) -> Option<(&str, &str)> {
    let is_name_character = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
    let (name, rest) = match text.strip_prefix('{') {
        Some(braced) => braced.split_once('}')?,
        None => text.split_at(text.find(|c| !is_name_character(c)).unwrap_or(text.len())),
    };
    let is_name =
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') && name.chars().all(is_name_character);
    is_name.then_some((name, rest))
}
