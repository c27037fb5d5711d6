//! A tree in which every value knows where it was written.

use crate::source::spec::problem::{Position, Route, Step};

#[derive(Clone, Debug)]
pub struct Node {
    pub(super) position: Position,
    pub(super) value: Value,
}

#[derive(Clone, Debug)]
pub(super) enum Value {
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
pub(super) struct Entry {
    pub key: String,
    pub(super) position: Position,
    pub node: Node,
    /// A program wrote it, perhaps of a later release, so it is passed over if it is unknown.
    pub may_be_unknown: bool,
}

impl From<&serde_json::Value> for Node {
    fn from(json: &serde_json::Value) -> Self {
        use serde_json::Value as Json;
        let position = Position::START;
        let entry = |(key, value): (&String, &Json)| Entry {
            key: key.clone(),
            position,
            node: value.into(),
            may_be_unknown: true,
        };
        let value = match json {
            Json::Null => Value::Null,
            Json::String(text) => Value::Scalar(text.clone()),
            Json::Bool(_) | Json::Number(_) => Value::Scalar(json.to_string()),
            Json::Array(items) => Value::List(items.iter().map(Self::from).collect()),
            Json::Object(fields) => Value::Mapping(fields.iter().map(entry).collect()),
        };
        Self { position, value }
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
