//! YAML events into a tree, with anchors, aliases and merge keys.

use std::collections::{HashMap, HashSet};

use saphyr_parser::{Event, Marker, Parser, ScalarStyle, StrInput};

use super::{Budget, Entry, Node, Position, Problem, Value, quoted, refuse_duplicates};

const CHECK_SYNTAX: &str = "check the indentation, quotes and brackets here and on the line before";

pub fn parse(text: &str) -> Result<Option<Node>, Problem> {
    // Text pasted from a web page has these, and no editor shows the difference.
    read(text).map_err(|problem| match text.split_once('\u{a0}') {
        Some((before, _)) if problem.remedy == CHECK_SYNTAX => {
            let line = Position::START.after(before).line;
            Problem { remedy: format!("line {line} has a no-break space: replace it with a plain one"), ..problem }
        }
        _ => problem,
    })
}

fn read(text: &str) -> Result<Option<Node>, Problem> {
    let mut reader = Reader { parser: Parser::new_from_str(text), anchors: HashMap::new(), budget: Budget::default() };
    let mut root = None;
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => return Ok(root),
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, position) => {
                let node = reader.node(event, position, 0)?;
                if !matches!(node.value, Value::Blank) && root.replace(node).is_some() {
                    let remedy = "give each load balancer a file of its own";
                    return Err(Problem::new("a second YAML document starts here", remedy).at(position));
                }
            }
        }
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Node>,
    budget: Budget,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Position), Problem> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, position_of(&span.start))),
            Some(Err(error)) => {
                Err(Problem::new(format!("invalid YAML: {}", error.info()), CHECK_SYNTAX)
                    .at(position_of(error.marker())))
            }
            None => Err(Problem::new("the file ends too soon", CHECK_SYNTAX)),
        }
    }

    fn node(&mut self, event: Event<'a>, position: Position, depth: usize) -> Result<Node, Problem> {
        self.budget.charge(depth, if let Event::Scalar(text, ..) = &event { text.len() } else { 0 }, position)?;
        let (value, anchor, tag) = match event {
            Event::Alias(anchor) => return self.expand(anchor, position, depth),
            Event::Scalar(text, style, anchor, tag) => {
                let plain = style == ScalarStyle::Plain && tag.as_ref().is_none_or(|tag| tag.suffix != "str");
                let value = match &*text {
                    "" if plain => Value::Blank,
                    "~" | "null" | "Null" | "NULL" if plain => Value::Null,
                    _ => Value::Scalar(text.into_owned()),
                };
                (value, anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => (self.list(depth)?, anchor, tag),
            Event::MappingStart(anchor, tag) => (self.mapping(depth)?, anchor, tag),
            _ => return Err(Problem::new("invalid YAML: a value is missing", CHECK_SYNTAX).at(position)),
        };
        if let Some(tag) = tag.filter(|tag| !tag.is_yaml_core_schema()) {
            let cause = format!("the YAML tag {} has no meaning here", quoted(&tag.to_string()));
            return Err(Problem::new(cause, "remove it, or put text that starts with ! in quotes").at(position));
        }
        let node = Node { position, value };
        if anchor != 0 {
            self.budget.charge_copy(&node, depth, position)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn expand(&mut self, anchor: usize, position: Position, depth: usize) -> Result<Node, Problem> {
        let Some(node) = self.anchors.get(&anchor) else {
            return Err(
                Problem::new("this alias is inside the value that it names", "write the value out").at(position)
            );
        };
        self.budget.charge_copy(node, depth, position)?;
        Ok(Node { position, value: node.value.clone() })
    }

    fn list(&mut self, depth: usize) -> Result<Value, Problem> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(Value::List(items)),
                (event, position) => items.push(self.node(event, position, depth + 1)?),
            }
        }
    }

    fn mapping(&mut self, depth: usize) -> Result<Value, Problem> {
        let mut entries = Vec::new();
        loop {
            let (event, position) = self.next()?;
            if event == Event::MappingEnd {
                refuse_duplicates(&entries)?;
                return merge(entries).map(Value::Mapping);
            }
            let Value::Scalar(key) = self.node(event, position, depth + 1)?.value else {
                return Err(Problem::new("a field's name must be text", CHECK_SYNTAX).at(position));
            };
            let (event, value_position) = self.next()?;
            entries.push(Entry { key, position, node: self.node(event, value_position, depth + 1)? });
        }
    }
}

/// Replaces a `<<` key by the fields of the mappings that it names. Fields given earlier or directly win.
fn merge(mut entries: Vec<Entry>) -> Result<Vec<Entry>, Problem> {
    let Some(index) = entries.iter().position(|entry| entry.key == "<<") else { return Ok(entries) };
    let merged = entries.remove(index).node;
    let sources = match merged.value {
        Value::List(items) => items,
        _ => vec![merged],
    };
    let mut given: HashSet<_> = entries.iter().map(|entry| entry.key.to_ascii_lowercase()).collect();
    for source in sources {
        let Value::Mapping(inherited) = source.value else {
            return Err(Problem::new("<< merges only mappings", "give it an alias of a mapping").at(source.position));
        };
        entries.extend(inherited.into_iter().filter(|entry| given.insert(entry.key.to_ascii_lowercase())));
    }
    Ok(entries)
}

fn position_of(marker: &Marker) -> Position {
    Position { line: marker.line(), column: marker.col() + 1 }
}
