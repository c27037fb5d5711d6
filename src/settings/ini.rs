//! oslo.config's INI dialect. Errors give a line's number and never its text, which may hold a password.

/// One `name = value`, with the section and the name in lower case.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub section: String,
    pub name: String,
    pub value: String,
    pub line: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("{line}: {cause}")]
pub struct SyntaxError {
    line: usize,
    cause: &'static str,
}

pub fn parse(text: &str) -> Result<Vec<Entry>, SyntaxError> {
    let mut entries: Vec<Entry> = Vec::new();
    let mut section = None;
    let mut may_continue = false;

    let text = text.replace("\r\n", "\n");
    for (raw, line) in text.split(['\n', '\r']).zip(1..) {
        let error = |cause| SyntaxError { line, cause };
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
            let name = header.strip_suffix(']').ok_or(error("a section's line must end with `]`"))?.trim();
            if name.is_empty() {
                return Err(error("the section has no name"));
            }
            section = Some(name.to_ascii_lowercase());
            may_continue = false;
        } else {
            let (name, value) = content.split_once(['=', ':']).ok_or(error("expected `name = value`"))?;
            if name.is_empty() {
                return Err(error("the option has no name"));
            }
            let section = section.clone().ok_or(error("an option must follow a section, such as [DEFAULT]"))?;
            let name = name.trim_end().to_ascii_lowercase();
            entries.push(Entry { section, name, value: unquote(value.trim_start()).to_owned(), line });
            may_continue = true;
        }
    }
    Ok(entries)
}

fn unquote(value: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}
