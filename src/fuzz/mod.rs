//! Seeded fuzz tests of what windlass parses. `FUZZ_ROUNDS` multiplies the cases, and `FUZZ_SEED`
//! chooses them.
//!
//! Input comes from a grammar, or is a good sample with a few faults. Test builds check arithmetic,
//! so an overflow fails as a panic does. Input is a few kilobytes at most, which bounds the time.

mod azure;
mod stored;
mod values;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

/// Text at the edges of what parsers expect.
#[rustfmt::skip]
const ODD: &[&str] = &[
    "", " ", "\n", "\r", "\t", "\0", "\u{1b}[2J", "\u{202e}", "\u{feff}", "é", "İ", "ß", "٣", "🚀",
    "/", "//", "..", ".", "-", "+", ":", ": ", ",", "=", "%", "%2F", "?a=b", "#", "@", "\\", "\"", "'",
    "*", "&a ", "*a", "[", "]", "{", "}", "---\n", "- ", "!!", "|",
    "0", "1", "-1", "3", "255", "256", "1m", "1n", "9Ei", "100%", "1e308", "1e-400", "NaN", "inf",
    "2147483647", "4294967295", "9223372036854775807", "-9223372036854775808", "18446744073709551616",
    "2562047h", "Never", "null", "true", "9999-12-30T21:59:59Z", "0001-01-01T00:00:00Z",
];

/// Runs `cases` inputs in each round. A failure is shrunk, and printed with its seed.
pub fn check<S: Strategy>(cases: u32, inputs: S, test: impl Fn(S::Value)) {
    let number = |name| std::env::var(name).map_or(1, |text| text.parse::<u32>().expect(name));
    let seed = number("FUZZ_SEED");
    let mut runner = TestRunner::new(Config {
        cases: cases * number("FUZZ_ROUNDS"),
        rng_seed: RngSeed::Fixed(seed.into()),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    });
    let outcome = runner.run(&inputs, |input| {
        test(input);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("with FUZZ_SEED={seed}: {failure}");
    }
}

fn odd_text() -> impl Strategy<Value = String> + Clone {
    prop_oneof![
        4 => select(ODD).prop_map(String::from),
        1 => vec(any::<char>(), 1..4).prop_map(String::from_iter),
    ]
}

/// One of the samples, with up to three stretches replaced, removed or repeated.
pub fn damaged_text(samples: Vec<impl Into<String>>) -> impl Strategy<Value = String> {
    let samples: Vec<String> = samples.into_iter().map(Into::into).collect();
    let faults = vec((any::<Index>(), 0..6_usize, odd_text(), 0..8_u8), 0..4);
    (select(samples), faults).prop_map(|(mut text, faults)| {
        for (at, length, odd, kind) in faults {
            let start = text.floor_char_boundary(at.index(text.len() + 1));
            let stretch = start..text.floor_char_boundary(start + length);
            let new = match kind {
                0 => text[stretch.clone()].repeat(40),
                _ => odd,
            };
            text.replace_range(stretch, &new);
        }
        text
    })
}

fn odd_scalar() -> impl Strategy<Value = Value> + Clone {
    let numbers = json!([
        0,
        1,
        -1,
        2,
        100,
        0.5,
        -0.0,
        1e308,
        65536,
        i32::MAX,
        i32::MIN,
        i64::MAX,
        i64::MIN,
        u64::MAX
    ]);
    prop_oneof![
        4 => odd_text().prop_map(Value::from),
        3 => select(numbers.as_array().unwrap().clone()),
        1 => select(vec![json!(null), json!(true), json!([]), json!({})]),
    ]
}

pub fn any_json() -> impl Strategy<Value = Value> {
    odd_scalar().prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            btree_map(odd_text(), inner, 0..4).prop_map(|map| json!(map)),
        ]
    })
}

/// One of the samples, with up to three values replaced. Most keep their type, and so get past the
/// first check.
pub fn damaged_json(samples: Vec<Value>) -> impl Strategy<Value = Value> {
    let faults = vec((any::<Index>(), odd_scalar(), 0..8_u8), 1..4);
    (select(samples), faults).prop_map(|(mut sample, faults)| {
        for (at, odd, kind) in faults {
            let mut places = Vec::new();
            pointers(&sample, String::new(), &mut places);
            let alike = |old: &Value| std::mem::discriminant(old) == std::mem::discriminant(&odd);
            places.retain(|place| kind == 0 || sample.pointer(place).is_some_and(alike));
            if !places.is_empty() {
                *sample.pointer_mut(at.get::<String>(&places)).unwrap() = odd;
            }
        }
        sample
    })
}

fn pointers(value: &Value, here: String, all: &mut Vec<String>) {
    for (key, child) in value.as_object().into_iter().flatten() {
        let key = key.replace('~', "~0").replace('/', "~1");
        pointers(child, format!("{here}/{key}"), all);
    }
    for (index, child) in value.as_array().into_iter().flatten().enumerate() {
        pointers(child, format!("{here}/{index}"), all);
    }
    all.push(here);
}
