//! JSON into a tree. serde_json hands out each value as a slice of the text, which gives its position.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Budget, Entry, Node, Position, Problem, Value, refuse_duplicates};

pub fn parse(text: &str) -> Result<Node, Problem> {
    let root = read(text, Position::START)?;
    Reader { rest: text, position: Position::START, budget: Budget::default() }.node(root, 0)
}

struct Reader<'a> {
    /// The text from the last value met onwards.
    rest: &'a str,
    position: Position,
    budget: Budget,
}

impl<'a> Reader<'a> {
    fn node(&mut self, raw: &'a RawValue, depth: usize) -> Result<Node, Problem> {
        let (text, position) = (raw.get(), self.advance_to(raw));
        self.budget.charge(depth, 0, position)?;
        let value = match text.as_bytes().first() {
            Some(b'{') => {
                let mut entries = Vec::new();
                for (key, value) in read::<Fields>(text, position)?.0 {
                    let position = self.advance_to(key);
                    entries.push(Entry {
                        key: read(key.get(), position)?,
                        position,
                        node: self.node(value, depth + 1)?,
                    });
                }
                refuse_duplicates(&entries)?;
                Value::Mapping(entries)
            }
            Some(b'[') => {
                let items = read::<Vec<&RawValue>>(text, position)?.into_iter();
                Value::List(items.map(|item| self.node(item, depth + 1)).collect::<Result<_, _>>()?)
            }
            Some(b'"') => Value::Scalar(read(text, position)?),
            Some(b'n') => Value::Null,
            _ => Value::Scalar(text.to_owned()),
        };
        Ok(Node { position, value })
    }

    /// Values are met in the order written, so the text is walked once.
    fn advance_to(&mut self, raw: &RawValue) -> Position {
        let (passed, rest) = self.rest.split_at(raw.get().as_ptr().addr() - self.rest.as_ptr().addr());
        (self.rest, self.position) = (rest, self.position.after(passed));
        self.position
    }
}

fn read<'a, T: Deserialize<'a>>(text: &'a str, start: Position) -> Result<T, Problem> {
    serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
        let position = match error.line() {
            0 | 1 => Position { column: start.column + error.column().saturating_sub(1), ..start },
            line => Position { line: start.line + line - 1, column: error.column().max(1) },
        };
        let remedy = match error.is_eof() {
            true => "the file seems cut short: write it again in full",
            false => "check the commas, quotes and brackets; for comments, use a .yaml file",
        };
        Problem::new(format!("invalid JSON: {cause}"), remedy).at(position)
    })
}

/// An object's fields in the order written, duplicates included.
struct Fields<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
