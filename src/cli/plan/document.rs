//! Splits YAML or JSON into documents, and reads each within limits.
//!
//! What `kubectl get` prints of a large cluster is one list of several hundred megabytes, which as a
//! tree would take ten times that. So a list's entries are handed over one by one.

use std::cell::Cell;
use std::fmt;
use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use regex::{Captures, Regex};
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

const MOST_DEPTH: usize = 64;
/// In one object. The API server stores none over 1.5 MiB, which is some 50,000 values.
const MOST_VALUES: usize = 500_000;
/// Aliases may grow a file to this many times its size, and by [`SPARE_BYTES`] more.
const MOST_GROWTH: usize = 4;
const SPARE_BYTES: usize = 16 << 20;
/// What a value weighs beside its text.
const VALUE_BYTES: usize = 4;

/// Takes a list's entry, and the path to it.
pub type Each<'a> = dyn FnMut(&[String], Value) -> Result<()> + 'a;

pub struct Document<'a> {
    /// The file's.
    pub name: &'a str,
    pub text: &'a str,
    /// The lines of the file that come before it.
    pub lines_before: usize,
    syntax: Syntax,
}

enum Syntax {
    Json,
    Yaml,
    /// It starts as JSON does. If it is not YAML either, this is the more useful error.
    Doubtful(serde_json::Error),
}

/// What is left of the weight that a file's values may have.
pub struct Allowance(Cell<usize>);

impl Allowance {
    pub fn of(file: &str) -> Self {
        Self(Cell::new(MOST_GROWTH * file.len() + SPARE_BYTES))
    }
}

/// As kubectl does, it cuts at lines that start with a marker. JSON values need none between them.
pub fn split<'a>(name: &'a str, file: &'a str) -> impl Iterator<Item = Document<'a>> {
    let (mut rest, mut lines) = (file, 0);
    // How much of `rest` is known to have no marker.
    let mut unmarked = 0;
    std::iter::from_fn(move || {
        loop {
            if rest.is_empty() {
                return None;
            }
            if unmarked == 0 {
                rest = after_marker(rest).unwrap_or(rest);
                let mut starts = rest.match_indices('\n').map(|(at, _)| at + 1);
                unmarked = starts
                    .find(|at| after_marker(&rest[*at..]).is_some())
                    .unwrap_or(rest.len());
            }
            let (length, syntax) = first_of(&rest[..unmarked]);
            let document = Document {
                name,
                text: &rest[..length],
                lines_before: lines,
                syntax,
            };
            lines += document.text.matches('\n').count();
            (rest, unmarked) = (&rest[length..], unmarked - length);
            let says_nothing = |line: &str| line.starts_with('%') || is_comment_or_blank(line);
            if !document.text.lines().all(says_nothing) {
                return Some(document);
            }
        }
    })
}

fn after_marker(line: &str) -> Option<&str> {
    let rest = line.strip_prefix("---").or(line.strip_prefix("..."))?;
    rest.chars()
        .next()
        .is_none_or(|c| c.is_ascii_whitespace())
        .then_some(rest)
}

fn is_comment_or_blank(line: &str) -> bool {
    line.trim().chars().next().is_none_or(|c| c == '#')
}

/// The length and the syntax of the first document in text without markers.
fn first_of(text: &str) -> (usize, Syntax) {
    let opens = |text: &str| text.trim_start().starts_with(['{', '[']);
    if !opens(text) {
        // JSON after comments is still read as JSON, which allows characters that YAML does not.
        let comments = text
            .split_inclusive('\n')
            .take_while(|line| is_comment_or_blank(line));
        let comments = comments.map(str::len).sum();
        let length = if opens(&text[comments..]) {
            comments
        } else {
            text.len()
        };
        return (length, Syntax::Yaml);
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    match values.next() {
        // Cut short, it is no better as YAML.
        Some(Err(error)) if error.is_eof() => (text.len(), Syntax::Json),
        Some(Err(error)) => (text.len(), Syntax::Doubtful(error)),
        _ => (values.byte_offset(), Syntax::Json),
    }
}

pub fn yaml_options(text: &str) -> serde_saphyr::Options {
    serde_saphyr::options! {
        // Depth and size are held below, alike for YAML and JSON.
        budget: serde_saphyr::budget! {
            max_depth: 2 * MOST_DEPTH,
            max_nodes: usize::MAX,
            max_events: usize::MAX,
            max_total_scalar_bytes: 2 * (MOST_GROWTH * text.len() + SPARE_BYTES),
            max_merge_keys: MOST_VALUES,
            max_aliases: MOST_VALUES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_VALUES },
        // `N` is a size family before it is a boolean; `0644` is a file mode; `123e4567` is a commit.
        strict_booleans: true,
        legacy_octal_numbers: true,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
        // As kubectl has it; Helm charts often repeat a label.
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        with_snippet: false,
    }
}

impl Document<'_> {
    /// Hands `each` the entries of the document if it is a list, or else of a field of it that is
    /// named in `lists`. Returns the rest, in which that list is empty.
    pub fn read(&self, lists: &[&str], allowance: &Allowance, each: &mut Each) -> Result<Value> {
        let mut reading = Reading {
            lists,
            each,
            allowance,
            values: 0,
            stopped: None,
        };
        let root = Tree {
            reading: &mut reading,
            depth: 0,
            streamed: Some(Vec::new()),
        };
        let read = match &self.syntax {
            Syntax::Json => root
                .deserialize(&mut serde_json::Deserializer::from_str(self.text))
                .map_err(|error| error.to_string()),
            yaml => serde_saphyr::with_deserializer_from_str_with_options(
                self.text,
                yaml_options(self.text),
                |input| root.deserialize(input),
            )
            .map_err(|error| match yaml {
                Syntax::Doubtful(as_json) => as_json.to_string(),
                _ => error.render_with_formatter(&serde_saphyr::UserMessageFormatter),
            }),
        };
        read.map_err(|mut why| {
            // Text copied from a web page has them, and they cannot be seen.
            if let Some(at) = self.text.lines().position(|line| line.contains('\u{a0}')) {
                why += &format!("; line {} has a no-break space", at + 1);
            }
            let in_file = || anyhow!("{}: {}", self.name, self.with_lines_of_file(&why));
            reading.stopped.unwrap_or_else(in_file)
        })
    }

    /// Both parsers count lines from the start of what they were given.
    fn with_lines_of_file(&self, message: &str) -> String {
        static LINE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\bline ([0-9]{1,10})\b").expect("a valid pattern"));
        let shifted = |found: &Captures| {
            let line = found[1].parse().unwrap_or(0_usize);
            format!("line {}", line + self.lines_before)
        };
        LINE.replace_all(message, shifted).into_owned()
    }
}

struct Reading<'a> {
    lists: &'a [&'a str],
    each: &'a mut Each<'a>,
    allowance: &'a Allowance,
    /// Those held at the moment.
    values: usize,
    stopped: Option<anyhow::Error>,
}

/// Reads one value.
struct Tree<'r, 'a> {
    reading: &'r mut Reading<'a>,
    depth: usize,
    /// Its path, if it is to hand over its entries should it be a list.
    streamed: Option<Vec<String>>,
}

impl<'a> Tree<'_, 'a> {
    fn charge<E: Error>(&self, bytes: usize) -> Result<(), E> {
        let left = &self.reading.allowance.0;
        let too_large = || {
            E::custom(format_args!(
                "aliases grow the file past the limit of {MOST_GROWTH} times its size"
            ))
        };
        left.set(left.get().checked_sub(bytes).ok_or_else(too_large)?);
        Ok(())
    }

    fn child(&mut self, streamed: Option<Vec<String>>) -> Tree<'_, 'a> {
        Tree {
            reading: self.reading,
            depth: self.depth + 1,
            streamed,
        }
    }
}

impl<'de> DeserializeSeed<'de> for Tree<'_, '_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        self.charge::<D::Error>(VALUE_BYTES)?;
        self.reading.values += 1;
        if self.depth > MOST_DEPTH {
            let why = format_args!("nested past the limit of {MOST_DEPTH} levels");
            return Err(Error::custom(why));
        }
        if self.reading.values > MOST_VALUES {
            let why = format_args!("one object is past the limit of {MOST_VALUES} values");
            return Err(Error::custom(why));
        }
        input.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($method:ident($value:ty)),*) => {$(
        fn $method<E: Error>(self, value: $value) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Tree<'_, '_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64)
    );

    fn visit_str<E: Error>(self, text: &str) -> Result<Value, E> {
        self.charge(text.len()).map(|()| text.into())
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut entries: A) -> Result<Value, A::Error> {
        let (mut kept, held) = (Vec::new(), self.reading.values);
        for index in 0_usize.. {
            let Some(entry) = entries.next_element_seed(self.child(None))? else {
                break;
            };
            let Some(path) = &self.streamed else {
                kept.push(entry);
                continue;
            };
            self.reading.values = held;
            let path = [&path[..], &[index.to_string()]].concat();
            if let Err(error) = (self.reading.each)(&path, entry) {
                self.reading.stopped = Some(error);
                return Err(Error::custom("stopped"));
            }
        }
        Ok(kept.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Value, A::Error> {
        let (mut map, is_root) = (Map::new(), self.depth == 0);
        while let Some(key) = fields.next_key::<String>()? {
            self.charge::<A::Error>(key.len())?;
            // The later object would silently take the earlier one's place.
            if is_root && key == "kind" && map.contains_key(&key) {
                return Err(Error::custom("a second kind; put --- between objects"));
            }
            let is_list = is_root && self.reading.lists.contains(&&*key);
            let value = fields.next_value_seed(self.child(is_list.then(|| vec![key.clone()])))?;
            map.insert(key, value);
        }
        Ok(map.into())
    }
}
