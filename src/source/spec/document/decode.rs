//! A forgiving serde deserializer over the tree: any letter case, quoted numbers and booleans, and every fault placed.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::tree::{Entry, Node, Value};
use crate::source::spec::problem::{Position, Problem, Route, Step, quoted};

const MAX_PROBLEMS: usize = 20;
/// Each attempt walks the document again, so their number is bounded even when they report nothing new.
const MAX_ATTEMPTS: usize = 3 * MAX_PROBLEMS;

/// Serde stops at the first fault. To name them all, the faulty value is set aside and decoding starts over.
pub fn decode<T: DeserializeOwned>(root: &mut Node) -> Result<T, Vec<Problem>> {
    let mut problems = Vec::new();
    for _ in 0..MAX_ATTEMPTS {
        let fault = match T::deserialize(&*root) {
            Ok(value) if problems.is_empty() => return Ok(value),
            Ok(_) => break,
            Err(fault) => fault,
        };
        let (route, position) = root.spoil(&fault.trail);
        if fault.kind != Kind::Consequence {
            problems.push(Problem::new(fault.cause, fault.remedy).at(position).in_field(&route));
        }
        if fault.trail.is_empty() || problems.len() == MAX_PROBLEMS {
            break;
        }
    }
    Err(problems)
}

impl Node {
    fn spoil(&mut self, trail: &[usize]) -> (Route, Position) {
        let (mut route, mut position, mut node) = (Route::default(), self.position, self);
        for &index in trail.iter().rev() {
            node = match &mut node.value {
                Value::List(items) => {
                    route.0.push(Step::Item(index));
                    position = items[index].position;
                    &mut items[index]
                }
                Value::Mapping(entries) => {
                    route.0.push(Step::Field(entries[index].key.chars().take(60).collect()));
                    position = entries[index].position;
                    &mut entries[index].node
                }
                _ => return (route, position),
            };
        }
        node.value = Value::Spoiled;
        (route, position)
    }

    fn is_spoiled(&self) -> bool {
        matches!(self.value, Value::Spoiled)
    }

    fn scalar(&self, wanted: &str) -> Result<&str, Fault> {
        match &self.value {
            Value::Scalar(text) => Ok(text),
            _ => Err(self.mismatch(wanted)),
        }
    }

    fn number<T: FromStr>(&self) -> Result<T, Fault> {
        let wanted = "a whole number";
        let text = self.scalar(wanted)?.trim();
        // Generators that know only floating point write 80.0. More zeros could be a thousands separator.
        let digits = text.strip_suffix(".0").unwrap_or(text);
        digits.parse().map_err(|_| match digits.trim_start_matches('-').parse::<u128>() {
            Ok(_) if text.starts_with('-') => Fault::new(format!("{text} is negative"), "write a positive number"),
            Ok(_) => Fault::new(format!("{text} is too large"), "write a smaller number"),
            Err(_) => self.mismatch(wanted),
        })
    }

    fn mismatch(&self, wanted: &str) -> Fault {
        let cause = match &self.value {
            Value::Blank | Value::Null | Value::Spoiled => "the value is missing".to_owned(),
            Value::Scalar(text) => format!("found {}", quoted(text)),
            Value::List(_) => "found a list".to_owned(),
            Value::Mapping(_) => "found a mapping".to_owned(),
        };
        Fault::new(cause, format!("write {wanted}"))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Fault {
    kind: Kind,
    cause: String,
    remedy: String,
    /// The index of each entry or item on the way to the faulty value, innermost first.
    trail: Vec<usize>,
}

#[derive(Debug, PartialEq)]
enum Kind {
    BadValue,
    MissingField(&'static str),
    /// A field is missing only because it was set aside.
    Consequence,
}

impl Fault {
    fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { kind: Kind::BadValue, cause: cause.into(), remedy: remedy.into(), trail: Vec::new() }
    }

    fn within(mut self, index: usize) -> Self {
        self.trail.push(index);
        self
    }
}

impl de::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(message.to_string(), "")
    }

    fn missing_field(field: &'static str) -> Self {
        Self { kind: Kind::MissingField(field), ..Self::new(format!("{field} is missing"), "add it") }
    }

    fn unknown_field(field: &str, known: &'static [&'static str]) -> Self {
        let remedy = match nearest(field, known) {
            Some(name) if similarity(field, name) > 0.8 => format!("did you mean {name}?"),
            Some(name) => format!("remove it; the nearest known field is {name}"),
            None => "remove it".to_owned(),
        };
        Self::new("unknown field", remedy)
    }

    fn unknown_variant(variant: &str, known: &'static [&'static str]) -> Self {
        Self::new(format!("unknown value {}", quoted(variant)), format!("write one of {}", known.join(", ")))
    }
}

fn similarity(written: &str, known: &str) -> f64 {
    let written = written.chars().take(60).collect::<String>().to_lowercase();
    // `port` is a better hint of `protocol_port` than their first letters suggest.
    let as_last_word = if known.ends_with(&format!("_{written}")) { 0.9 } else { 0.0 };
    strsim::jaro_winkler(&written, known).max(as_last_word)
}

fn nearest(written: &str, known: &'static [&'static str]) -> Option<&'static str> {
    known.iter().copied().rev().max_by(|a, b| similarity(written, a).total_cmp(&similarity(written, b)))
}

/// The known spelling of a name, whatever its letter case and whether it has hyphens or underscores.
fn spelling<'a>(written: &'a str, known: &'static [&'static str]) -> &'a str {
    let fold = |byte: u8| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() };
    let same = |name: &&str| name.bytes().map(fold).eq(written.trim().bytes().map(fold));
    known.iter().copied().find(same).unwrap_or(written)
}

macro_rules! whole_numbers {
    ($($method:ident $visit:ident $type:ty,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            visitor.$visit(self.number::<$type>()?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &Node {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.value {
            Value::Mapping(_) => self.deserialize_map(visitor),
            _ => self.deserialize_string(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.value {
            Value::Blank => visitor.visit_str(""),
            _ => visitor.visit_str(self.scalar("a single value; text that starts with [ or { needs quotes")?),
        }
    }

    whole_numbers! {
        deserialize_u8 visit_u8 u8,
        deserialize_u16 visit_u16 u16,
        deserialize_u32 visit_u32 u32,
        deserialize_i64 visit_i64 i64,
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let wanted = "true or false";
        match self.scalar(wanted)?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => visitor.visit_bool(true),
            "false" | "no" | "off" | "0" => visitor.visit_bool(false),
            _ => Err(self.mismatch(wanted)),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.value {
            Value::Blank => Err(self.mismatch("one, or remove the field")),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match &self.value {
            Value::List(items) => visitor.visit_seq(Items { items, next: 0 }),
            _ => Err(self.mismatch("a list, or [] for an empty one")),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_struct("", &[], visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let Value::Mapping(entries) = &self.value else {
            return Err(self.mismatch("a mapping of fields, as in name: value"));
        };
        visitor.visit_map(Fields { entries, known, next: 0 }).map_err(|mut fault| {
            if let (Kind::MissingField(field), []) = (&fault.kind, fault.trail.as_slice())
                && entries.iter().any(|entry| entry.node.is_spoiled() && nearest(&entry.key, known) == Some(field))
            {
                fault.kind = Kind::Consequence;
            }
            fault
        })
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let Value::Scalar(written) = &self.value else {
            return Err(self.mismatch(&format!("one of {}", known.join(", "))));
        };
        visitor.visit_enum(spelling(written, known).into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 u64 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

struct Items<'a> {
    items: &'a [Node],
    next: usize,
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Fault> {
        let Some(index) = (self.next..self.items.len()).find(|&index| !self.items[index].is_spoiled()) else {
            return Ok(None);
        };
        self.next = index + 1;
        seed.deserialize(&self.items[index]).map(Some).map_err(|fault| fault.within(index))
    }
}

struct Fields<'a> {
    entries: &'a [Entry],
    known: &'static [&'static str],
    next: usize,
}

impl<'de> de::MapAccess<'de> for Fields<'_> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Fault> {
        let given = |&index: &usize| {
            let Entry { key, node, may_be_unknown, .. } = &self.entries[index];
            let is_passed_over = *may_be_unknown && !self.known.is_empty() && !self.known.contains(&key.as_str());
            // As in Octavia's API, null means that the field is not given.
            !is_passed_over && !matches!(node.value, Value::Null | Value::Spoiled)
        };
        let Some(index) = (self.next..self.entries.len()).find(given) else { return Ok(None) };
        self.next = index + 1;
        let entry = &self.entries[index];
        let key = Node { position: entry.position, value: Value::Scalar(spelling(&entry.key, self.known).to_owned()) };
        seed.deserialize(&key).map(Some).map_err(|fault| fault.within(index))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        let index = self.next - 1;
        seed.deserialize(&self.entries[index].node).map_err(|fault| fault.within(index))
    }
}
