//! A YAML or JSON file as a tree in which every value knows where it was written.

use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value as Json;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, Error, Location, NonFiniteFloatPolicy, Spanned};

use super::problem::{Position, Problem, Route, Step, quoted};

pub const MAX_BYTES: usize = 4 << 20;
const MAX_DEPTH: usize = 32;
const MAX_VALUES: usize = 250_000;
const CHECK_SYNTAX: &str = "check the indentation, quotes and brackets here and on the line before";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Yaml,
    Json,
}

pub fn parse(bytes: &[u8], syntax: Syntax) -> Result<Node, Problem> {
    if bytes.len() > MAX_BYTES {
        let cause = format!("the file is larger than {} MiB", MAX_BYTES >> 20);
        return Err(Problem::new(cause, "split the load balancer into several"));
    }
    let (mut text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // A crash can leave a file's tail full of NULs, which a YAML scanner takes for its end.
    if let Some((before, after)) =
        text.find(|c| c == '\0' || (is_malformed && c == '\u{fffd}')).map(|at| text.split_at(at))
    {
        let cause = if after.starts_with('\0') { "contains a NUL byte" } else { "is not UTF-8 or UTF-16 text" };
        return Err(Problem::new(format!("the file {cause}"), "save it as UTF-8").at(Position::START.after(before)));
    }
    if syntax == Syntax::Json && !text.trim().is_empty() {
        text = json_as_yaml(&text)?.into();
    }
    let options = serde_saphyr::options! {
        // Both reach `decode`, which also finds those that differ only in spelling.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        reject_unsupported_tags: true,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            flow_nesting_limit: MAX_VALUES,
            max_nodes: MAX_VALUES,
            max_aliases: MAX_VALUES,
            max_anchors: MAX_VALUES,
            max_merge_keys: MAX_VALUES,
            max_total_scalar_bytes: 2 * MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents = serde_saphyr::from_multiple_with_options::<Node>(&text, options);
    let mut documents = documents.map_err(|error| explain(&error, &text))?.into_iter();
    match (documents.next(), documents.next()) {
        (Some(mut root), None) => {
            restore(&mut root, &text);
            Ok(root)
        }
        (None, _) => Err(Problem::new("the file is empty", "describe a load balancer in it, or delete the file")),
        (_, Some(second)) => {
            let remedy = "give each load balancer a file of its own";
            Err(Problem::new("a second YAML document starts here", remedy).at(position(second.referenced)))
        }
    }
}

/// serde_json judges the syntax, but tells no value's place. Valid JSON is YAML, once a few characters are escaped.
fn json_as_yaml(text: &str) -> Result<String, Problem> {
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| {
        let remedy = match error.is_eof() {
            true => "the file seems cut short: write it again in full",
            false => "check the commas, quotes and brackets; for comments, use a .yaml file",
        };
        let position = Position { line: error.line(), column: error.column().max(1) };
        Problem::new(format!("invalid JSON: {}", without_place(&error)), remedy).at(position)
    })?;
    let mut yaml = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\u{7f}'..='\u{9f}' | '\u{fffe}' | '\u{ffff}' => yaml += &format!("\\u{:04x}", u32::from(c)),
            _ => yaml.push(c),
        }
    }
    Ok(yaml)
}

fn without_place(error: &impl fmt::Display) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause).to_owned()
}

fn explain(error: &Error, text: &str) -> Problem {
    let problem = match error.original_error() {
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            Problem::new(format!("values are nested more than {MAX_DEPTH} deep"), "check the brackets and indentation")
        }
        Error::Budget { .. } => Problem::new(
            format!("with aliases expanded, the file has over {MAX_VALUES} values or {} MiB", MAX_BYTES >> 19),
            "use fewer aliases, or split the load balancer into several",
        ),
        Error::UnsupportedTag { tag, location } => {
            // The location is that of the value after the tag.
            let before = text.get(..location.span().byte_offset().unwrap_or(0) as usize).unwrap_or_default();
            let at = before.rsplit_once(tag.as_str()).map_or(position(*location), |(it, _)| Position::START.after(it));
            let cause = format!("the YAML tag {} has no meaning here", quoted(tag));
            return Problem::new(cause, "remove it, or put text that starts with ! in quotes").at(at);
        }
        Error::RecursiveReferencesRequireWeakTypes { .. } => {
            Problem::new("this alias is inside the value that it names", "write the value out")
        }
        other => {
            // Text pasted from a web page has these, and no editor shows the difference.
            let line = text.split_once('\u{a0}').map(|(before, _)| Position::START.after(before).line);
            let remedy = line.map(|line| format!("line {line} has a no-break space: replace it with a plain one"));
            Problem::new(format!("invalid YAML: {}", without_place(other)), remedy.as_deref().unwrap_or(CHECK_SYNTAX))
        }
    };
    Problem { position: error.location().map(position), ..problem }
}

pub fn position(location: Location) -> Position {
    Position { line: location.line() as usize, column: location.column() as usize }
}

pub type Node = Spanned<Value>;

pub enum Value {
    /// Nothing follows the colon or the hyphen, as at the end of a file that was cut short.
    Blank,
    Null,
    /// Text, a number or a boolean: the field that receives it decides, so quotes make no difference.
    Scalar(String),
    /// A number or a boolean, until `restore` has found how it was written.
    Interpreted,
    List(Vec<Node>),
    Mapping(Vec<(Node, Node)>),
}

/// Puts back what the parser's reading of a plain scalar lost. Otherwise `value: 1.10` would match 1.1.
fn restore(node: &mut Node, text: &str) {
    let span = node.defined.span();
    let place = span.byte_offset().zip(span.byte_len()).map(|(at, length)| at as usize..(at + length) as usize);
    let written = place.and_then(|place| text.get(place)).unwrap_or_default();
    match &mut node.value {
        Value::Null if written.is_empty() => node.value = Value::Blank,
        Value::Interpreted => node.value = Value::Scalar(written.trim_matches(['"', '\'']).to_owned()),
        Value::List(items) => items.iter_mut().for_each(|item| restore(item, text)),
        Value::Mapping(fields) => {
            fields.iter_mut().flat_map(|(key, value)| [key, value]).for_each(|it| restore(it, text))
        }
        _ => {}
    }
}

/// For what a program wrote, which has no places to show.
pub fn from_json(json: &Json) -> Node {
    let node = |value| Spanned::new(value, Location::UNKNOWN, Location::UNKNOWN);
    node(match json {
        Json::Null => Value::Null,
        Json::String(text) => Value::Scalar(text.clone()),
        Json::Bool(_) | Json::Number(_) => Value::Scalar(json.to_string()),
        Json::Array(items) => Value::List(items.iter().map(from_json).collect()),
        Json::Object(map) => {
            Value::Mapping(map.iter().map(|(key, it)| (node(Value::Scalar(key.clone())), from_json(it))).collect())
        }
    })
}

/// Where `route` leads, or its nearest ancestor if the file leaves that field out.
pub fn locate(mut node: &Node, route: &Route) -> Position {
    let mut location = node.referenced;
    for step in &route.0 {
        let next = match (step, &node.value) {
            (Step::Item(index), Value::List(items)) => items.get(*index).map(|item| (item, item.referenced)),
            (Step::Field(name), Value::Mapping(fields)) => {
                let field =
                    fields.iter().find(|(key, _)| matches!(&key.value, Value::Scalar(key) if spells(key, name)));
                field.map(|(key, value)| (value, key.referenced))
            }
            _ => None,
        };
        let Some(next) = next else { break };
        (node, location) = next;
    }
    position(location)
}

/// Whether `written` is the name, in any letter case and with hyphens or underscores.
pub fn spells(written: &str, name: &str) -> bool {
    let fold = |byte: u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    name.bytes().map(fold).eq(written.trim().bytes().map(fold))
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::Null)
    }
}

macro_rules! numbers_and_booleans {
    ($($visit:ident $type:ty),*) => {$(
        fn $visit<E>(self, _: $type) -> Result<Self, E> {
            Ok(Self::Interpreted)
        }
    )*};
}

impl<'de> Visitor<'de> for Value {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    numbers_and_booleans!(visit_bool bool, visit_i64 i64, visit_u64 u64, visit_i128 i128, visit_u128 u128, visit_f64 f64);

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self::Scalar(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(Self::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| fields.next_entry().transpose()).collect::<Result<_, _>>().map(Self::Mapping)
    }
}
