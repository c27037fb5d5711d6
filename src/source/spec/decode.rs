//! From a tree to the spec's types, naming every fault and not only the first.
//!
//! serde knows one spelling of each name and stops at the first fault. So the tree is first held against the JSON
//! Schema of the type, which gives plain JSON that serde cannot refuse.

use std::collections::BTreeMap;

use schemars::Schema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::converter::Origin;
use super::document::{Node, Value, position, spells};
use super::problem::{Problem, Route, Step, quoted};
use super::{unknown, values};
use crate::settings::with_units;

pub const MAX_PROBLEMS: usize = 100;

/// `schema` is that of `T`.
pub fn decode<T: DeserializeOwned>(root: &Node, schema: &Schema, origin: Origin) -> Result<T, Vec<Problem>> {
    let mut decoder = Decoder { root: schema.as_value(), origin, problems: Vec::new() };
    let json = decoder.value(root, schema.as_value(), &Route::default());
    if !decoder.problems.is_empty() {
        return Err(decoder.problems);
    }
    serde_json::from_value(json).map_err(|error| vec![Problem::new(error.to_string(), "")])
}

struct Decoder<'a> {
    root: &'a Json,
    origin: Origin,
    problems: Vec<Problem>,
}

impl<'a> Decoder<'a> {
    /// Null after a problem.
    fn value(&mut self, node: &Node, schema: &'a Json, at: &Route) -> Json {
        if self.problems.len() >= MAX_PROBLEMS {
            return Json::Null;
        }
        let is_optional = schema["anyOf"][1]["type"] == "null"
            || schema["type"].as_array().is_some_and(|it| it.iter().any(|kind| kind == "null"));
        let schema = self.resolve(schema, matches!(node.value, Value::Mapping(_)));
        let kind = schema["type"].as_str().or(schema["type"][0].as_str()).unwrap_or_default();
        let result = match (kind, &node.value) {
            (_, Value::Blank) if is_optional => Err(mismatch(node, "one, or remove the field")),
            ("object", Value::Mapping(fields)) => Ok(self.fields(fields, schema, at).into()),
            ("object", _) => Err(mismatch(node, "a mapping of fields, as in name: value")),
            ("array", Value::List(items)) => {
                Ok((0..).zip(items).map(|(index, it)| self.value(it, &schema["items"], &at.item(index))).collect())
            }
            ("array", _) => Err(match at.0.last() {
                Some(Step::Field(name)) => mismatch(node, &format!("a list, or {name}: [] for none")),
                _ => mismatch(node, "a list"),
            }),
            ("boolean", _) => boolean(node).ok_or_else(|| mismatch(node, "true or false")),
            ("integer", _) => integer(node, schema),
            (_, Value::Blank) => values::text("", schema),
            (_, Value::Scalar(text)) => values::text(text, schema),
            _ => Err(mismatch(node, single_value(node, schema, at))),
        };
        result.map_err(|problem| self.problems.push(problem.in_field(at))).unwrap_or_default()
    }

    /// Follows references. Of alternatives it takes the first, unless a mapping was written and another has fields.
    fn resolve(&self, schema: &'a Json, is_mapping: bool) -> &'a Json {
        let definition = schema["$ref"].as_str().and_then(|it| self.root["$defs"].get(it.strip_prefix("#/$defs/")?));
        let alternative = schema["anyOf"]
            .as_array()
            .and_then(|all| all.iter().find(|each| is_mapping && each["$ref"].is_string()).or(all.first()));
        definition.or(alternative).map_or(schema, |inner| self.resolve(inner, is_mapping))
    }

    fn fields(&mut self, written: &[(Node, Node)], schema: &'a Json, at: &Route) -> Map<String, Json> {
        let known = || schema["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        let (mut fields, mut lines, mut strangers, mut has_repeats) = (Map::new(), BTreeMap::new(), Vec::new(), false);
        for (key, value) in written {
            let text = if let Value::Scalar(text) = &key.value { text.as_str() } else { "" };
            let name = known().find(|name| spells(text, name));
            match (name, name.and_then(|name| lines.insert(name, key.referenced.line()))) {
                // A field that came through `<<` gives way to one that is written out.
                (_, Some(_)) if key.referenced != key.defined => {}
                // One lost hyphen repeats all the fields of an item.
                (_, Some(_)) if has_repeats => {}
                (_, Some(line)) => {
                    let cause = format!("{} is given twice, first on line {line}", quoted(text));
                    self.problems.push(Problem::new(cause, "remove one of the two").at(position(key.referenced)));
                    has_repeats = true;
                }
                // As in Octavia's API, null means that the field is not given.
                _ if matches!(value.value, Value::Null) => {}
                (Some(name), None) => {
                    fields.insert(name.to_owned(), self.value(value, &schema["properties"][name], &at.field(name)));
                }
                // A later release of the provider may send more.
                (None, _) if self.origin == Origin::Api => {}
                (None, _) if at.0.is_empty() && is_wrapper(key, value) => {
                    let remedy = "remove this wrapper of Octavia's API, and move its fields to the top";
                    self.problems.push(Problem::new("unknown field", remedy).in_field(&at.field(text)));
                    self.value(value, schema, &at.field(text));
                    return fields;
                }
                (None, _) => strangers.push(text),
            }
        }
        let required = schema["required"].as_array().into_iter().flatten().filter_map(Json::as_str);
        let mut missing: Vec<_> = required.filter(|name| !fields.contains_key(*name)).collect();
        for text in strangers.into_iter().take(MAX_PROBLEMS.saturating_sub(self.problems.len())) {
            let text: String = text.chars().take(60).collect();
            let remedy = unknown::remedy(&text, &Vec::from_iter(known()), &mut missing);
            self.problems.push(Problem::new("unknown field", remedy).in_field(&at.field(&text)));
        }
        self.problems.extend(missing.into_iter().map(|name| {
            let field = &schema["properties"][name];
            let remedy = match &field["examples"][0] {
                _ if field["type"] == "array" => format!("if the file is not cut short, write {name}: [] for none"),
                Json::Null => "add it".to_owned(),
                example => format!("add it, as in {example}"),
            };
            Problem::new(format!("{name} is missing"), remedy).in_field(at)
        }));
        fields
    }
}

/// Whether this is how Octavia's API encloses a load balancer.
pub fn is_wrapper(key: &Node, value: &Node) -> bool {
    matches!((&key.value, &value.value), (Value::Scalar(key), Value::Mapping(_)) if spells(key, "loadbalancer"))
}

fn mismatch(node: &Node, wanted: &str) -> Problem {
    let cause = match &node.value {
        Value::Scalar(text) => format!("found {}", quoted(text)),
        Value::List(_) => "found a list".to_owned(),
        Value::Mapping(_) => "found a mapping".to_owned(),
        _ => "the value is missing".to_owned(),
    };
    Problem::new(cause, format!("write {wanted}"))
}

/// What to write in place of a list or a mapping.
fn single_value(node: &Node, schema: &Json, at: &Route) -> &'static str {
    let is_pool = matches!(at.0.last(), Some(Step::Field(name)) if name.ends_with("_pool"));
    let is_free_text = schema["enum"].is_null() && (schema["format"].is_null() || schema["format"] == "Line");
    // YAML makes these of `[a-z]` and `{name}`.
    let was_meant_as_text = match &node.value {
        Value::List(items) => matches!(&items[..], [only] if matches!(only.value, Value::Scalar(_))),
        Value::Mapping(fields) => fields.iter().all(|(_, it)| matches!(it.value, Value::Blank | Value::Null)),
        _ => false,
    };
    match node.value {
        Value::Mapping(_) if is_pool => "only the pool's name here, and the pool itself in the list under pools",
        _ if is_pool => "the name of one pool",
        _ if is_free_text && was_meant_as_text => "a single value; text that starts with [ or { needs quotes",
        Value::List(_) => "a single value, not a list",
        _ => "a single value, with no fields of its own",
    }
}

fn boolean(node: &Node) -> Option<Json> {
    let Value::Scalar(text) = &node.value else { return None };
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true.into()),
        "false" | "no" | "off" | "0" => Some(false.into()),
        _ => None,
    }
}

fn integer(node: &Node, schema: &Json) -> Result<Json, Problem> {
    let text = if let Value::Scalar(text) = &node.value { text.trim() } else { "" };
    // Generators that know only floating point write 80.0. More zeros could be a thousands separator.
    let number: i128 = match (text.strip_suffix(".0").unwrap_or(text).parse(), values::unit_of(schema)) {
        (Ok(number), _) => number,
        (Err(_), None) => return Err(mismatch(node, "a whole number")),
        (Err(_), Some((unit, units))) => {
            let wanted = format!("a whole number of {units}, or a duration such as 30s, 1h or 365d");
            let nanoseconds = with_units(text).ok_or_else(|| mismatch(node, &wanted))?.as_nanos();
            if !nanoseconds.is_multiple_of(unit.as_nanos()) {
                return Err(mismatch(node, &format!("a duration that comes to whole {units}")));
            }
            (nanoseconds / unit.as_nanos()).cast_signed()
        }
    };
    let widest = if schema["format"] == "uint32" { u32::MAX.into() } else { i64::MAX };
    let (least, most) = (schema["minimum"].as_i64().unwrap_or(i64::MIN), schema["maximum"].as_i64().unwrap_or(widest));
    match i64::try_from(number) {
        Ok(number) if (least..=most).contains(&number) => Ok(number.into()),
        _ if (least, most) == (1, 65535) => {
            Err(Problem::new(format!("{number} is not a port"), "write one from 1 to 65535"))
        }
        _ if number > most.into() => Err(Problem::new(format!("{text} is too large"), "write a smaller number")),
        _ => Err(Problem::new(format!("{number} is too small"), format!("write {least} or more"))),
    }
}
