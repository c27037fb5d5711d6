//! A YAML or JSON file as a tree in which every value knows where it was written.

mod decode;
mod json;
mod yaml;

use std::collections::HashMap;
use std::fmt;

use super::problem::{Position, Problem};

pub use decode::decode;

pub const MAX_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 32;
const MAX_VALUES: usize = 250_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Yaml,
    Json,
}

#[derive(Clone, Debug)]
pub struct Node {
    position: Position,
    value: Value,
}

#[derive(Clone, Debug)]
enum Value {
    /// Nothing follows the colon or the hyphen, as at the end of a file that was cut short.
    Blank,
    Null,
    /// Text, a number or a boolean: the field that receives it decides, so quotes make no difference.
    Scalar(String),
    List(Vec<Node>),
    Mapping(Vec<Entry>),
    /// Has been reported as faulty, and is passed over in the search for further faults.
    Spoiled,
}

#[derive(Clone, Debug)]
struct Entry {
    key: String,
    position: Position,
    node: Node,
}

/// The way from the top of a document to one value, such as `pools[0].members[2].weight`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route(Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    Field(String),
    Item(usize),
}

impl Route {
    pub fn field(&self, name: &str) -> Self {
        self.then(Step::Field(name.to_owned()))
    }

    pub fn item(&self, index: usize) -> Self {
        self.then(Step::Item(index))
    }

    fn then(&self, step: Step) -> Self {
        Self(self.0.iter().cloned().chain([step]).collect())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(depth, step)| match step {
            Step::Field(name) if depth == 0 => f.write_str(name),
            Step::Field(name) => write!(f, ".{name}"),
            Step::Item(index) => write!(f, "[{index}]"),
        })
    }
}

impl Node {
    /// Where `route` leads, or its nearest ancestor if the file leaves that field out.
    pub fn locate(&self, route: &Route) -> Position {
        let (mut node, mut position) = (self, self.position);
        for step in &route.0 {
            let next = match (step, &node.value) {
                (Step::Item(index), Value::List(items)) => items.get(*index).map(|item| (item, item.position)),
                (Step::Field(name), Value::Mapping(entries)) => {
                    let entry = entries.iter().find(|entry| entry.key.eq_ignore_ascii_case(name));
                    entry.map(|entry| (&entry.node, entry.position))
                }
                _ => None,
            };
            let Some(next) = next else { break };
            (node, position) = next;
        }
        position
    }
}

pub fn parse(bytes: &[u8], syntax: Syntax) -> Result<Node, Problem> {
    if bytes.len() > MAX_BYTES {
        return Err(too_large());
    }
    let text = text_of(bytes)?;
    let root = match syntax {
        _ if text.trim().is_empty() => None,
        Syntax::Yaml => yaml::parse(&text)?,
        Syntax::Json => Some(json::parse(&text)?),
    };
    root.filter(|root| !matches!(root.value, Value::Blank | Value::Null))
        .ok_or_else(|| Problem::new("the file is empty", "describe a load balancer in it, or delete the file"))
}

fn text_of(bytes: &[u8]) -> Result<String, Problem> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>().ok(),
        _ => None,
    };
    let not_text = || Problem::new("the file is not UTF-8 or UTF-16 text", "save it as UTF-8");
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes).ok_or_else(not_text)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes).ok_or_else(not_text)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).map_err(|error| {
            let valid = String::from_utf8_lossy(&rest[..error.utf8_error().valid_up_to()]);
            not_text().at(Position::START.after(&valid))
        })?,
    };
    // The YAML scanner takes a NUL for the end of the file, and a crash can leave a file's tail full of them.
    match text.split_once('\0') {
        Some((before, _)) => {
            Err(Problem::new("the file contains a NUL byte", "save it as UTF-8").at(Position::START.after(before)))
        }
        None => Ok(text),
    }
}

fn too_large() -> Problem {
    Problem::new(format!("the file is larger than {} MiB", MAX_BYTES >> 20), "split the load balancer into several")
}

/// What a tree has cost so far. Aliases are charged as the copies that they stand for.
#[derive(Default)]
struct Budget {
    values: usize,
    bytes: usize,
}

impl Budget {
    fn charge(&mut self, depth: usize, bytes: usize, position: Position) -> Result<(), Problem> {
        self.values += 1;
        self.bytes += bytes;
        let problem = if depth > MAX_DEPTH {
            Problem::new(format!("values are nested more than {MAX_DEPTH} deep"), "check the brackets and indentation")
        } else if self.values > MAX_VALUES || self.bytes > 2 * MAX_BYTES {
            Problem::new(
                format!("with aliases expanded, the file has over {MAX_VALUES} values or {} MiB", MAX_BYTES >> 19),
                "use fewer aliases, or split the load balancer into several",
            )
        } else {
            return Ok(());
        };
        Err(problem.at(position))
    }

    fn charge_copy(&mut self, node: &Node, depth: usize, position: Position) -> Result<(), Problem> {
        self.charge(depth, if let Value::Scalar(text) = &node.value { text.len() } else { 0 }, position)?;
        match &node.value {
            Value::List(items) => items.iter().try_for_each(|item| self.charge_copy(item, depth + 1, position)),
            Value::Mapping(entries) => entries.iter().try_for_each(|entry| {
                self.charge(depth, entry.key.len(), position)?;
                self.charge_copy(&entry.node, depth + 1, position)
            }),
            _ => Ok(()),
        }
    }
}

fn refuse_duplicates(entries: &[Entry]) -> Result<(), Problem> {
    let mut seen = HashMap::new();
    for entry in entries {
        if let Some(first) = seen.insert(entry.key.to_ascii_lowercase(), entry.position) {
            let cause = format!("{} is given twice, first on line {}", quoted(&entry.key), first.line);
            return Err(Problem::new(cause, "remove one of the two").at(entry.position));
        }
    }
    Ok(())
}

/// Text from the file, short enough and safe to repeat in a message.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
