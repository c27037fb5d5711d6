//! oslo.config's INI dialect. Errors give a line's number and never its text, which may hold a password.

use anyhow::{Result, anyhow};

/// One `name = value`, with the section and the name in lower case.
pub struct Assignment {
    pub section: String,
    pub name: String,
    pub value: String,
    /// `file:line`
    pub place: String,
}

impl Assignment {
    pub fn is(&self, section: &str, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name) && self.section.eq_ignore_ascii_case(section)
    }
}

pub fn parse(file: &str, text: &str) -> Result<Vec<Assignment>> {
    let mut entries: Vec<Assignment> = Vec::new();
    let mut section = None;
    let mut may_continue = false;

    let text = text.replace("\r\n", "\n");
    for (raw, line) in text.split(['\n', '\r']).zip(1..) {
        let place = format!("{file}:{line}");
        let error = |cause| anyhow!("{place}: {cause}");
        let content = raw.trim();
        if content.contains('\0') {
            return Err(error("this is not UTF-8 text; save the file as UTF-8"));
        } else if content.is_empty() {
            may_continue = false;
        } else if content.starts_with(['#', ';']) {
            may_continue &= raw.starts_with([' ', '\t']);
        } else if let Some(previous) = entries.last_mut().filter(|_| may_continue && raw.starts_with([' ', '\t'])) {
            previous.value.push('\n');
            previous.value.push_str(content);
        } else if let Some(header) = content.strip_prefix('[') {
            let name = header.strip_suffix(']').ok_or_else(|| error("a section's line must end with `]`"))?.trim();
            if name.is_empty() {
                return Err(error("the section has no name"));
            }
            section = Some(name.to_ascii_lowercase());
            may_continue = false;
        } else {
            let (name, value) = content.split_once(['=', ':']).ok_or_else(|| error("expected `name = value`"))?;
            if name.is_empty() {
                return Err(error("the option has no name"));
            }
            let section = section.clone().ok_or_else(|| error("an option must follow a section, such as [DEFAULT]"))?;
            let name = name.trim_end().to_ascii_lowercase();
            entries.push(Assignment { section, name, value: unquote(value.trim_start()).to_owned(), place });
            may_continue = true;
        }
    }
    Ok(entries)
}

fn unquote(value: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}
