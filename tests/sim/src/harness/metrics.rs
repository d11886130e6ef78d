//! Reads Prometheus's text format.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

/// One scrape.
#[derive(Clone, Debug)]
pub struct Metrics {
    pub text: String,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub name: String,
    /// Values stay escaped as they were sent.
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Metrics {
    pub fn parse(text: String) -> Result<Self> {
        let lines = text
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'));
        let samples =
            lines.map(|line| sample(line).with_context(|| format!("not a sample: {line}")));
        Ok(Self {
            samples: samples.collect::<Result<_>>()?,
            text,
        })
    }

    /// The series of this name that have all of these labels.
    pub fn series(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&Sample> {
        let has = |sample: &Sample, (key, value): &(&str, &str)| {
            sample.labels.get(*key).is_some_and(|v| v == value)
        };
        let named = self.samples.iter().filter(|sample| sample.name == name);
        named
            .filter(|sample| labels.iter().all(|label| has(sample, label)))
            .collect()
    }

    /// Their sum, which is 0 when there are none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.series(name, labels)
            .iter()
            .fold(0.0, |sum, sample| sum + sample.value)
    }
}

/// No regular expression: in a debug build that takes most of a second for each scrape.
fn sample(line: &str) -> Option<Sample> {
    let word = |text: &str| {
        let fits = |c: u8| c.is_ascii_alphanumeric() || c == b'_' || c == b':';
        (!text.is_empty() && text.bytes().all(fits)).then(|| text.to_owned())
    };
    let (name, mut rest) = line.split_at(line.find(['{', ' '])?);
    let mut labels = BTreeMap::new();
    if let Some(inside) = rest.strip_prefix('{') {
        rest = inside;
        while !rest.starts_with('}') {
            let (key, quoted) = rest.split_once('=')?;
            let (value, mut escaped) = (quoted.strip_prefix('"')?, false);
            let end = value.bytes().position(|c| {
                let closes = c == b'"' && !escaped;
                escaped = c == b'\\' && !escaped;
                closes
            })?;
            labels.insert(word(key)?, value[..end].to_owned());
            rest = &value[end + 1..];
            rest = rest.strip_prefix(',').unwrap_or(rest);
        }
        rest = &rest[1..];
    }
    Some(Sample {
        name: word(name)?,
        labels,
        value: rest.strip_prefix(' ')?.split(' ').next()?.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_the_series_that_match() {
        let text = "# HELP calls\ncalls{op=\"put\",note=\"a \\\"} 9\"} 2\ncalls{op=\"get\"} 3 # {id=\"x\"} 1\nup 1\n";
        let metrics = Metrics::parse(text.to_owned()).unwrap();
        assert_eq!(metrics.sum("calls", &[]), 5.0);
        assert_eq!(metrics.sum("calls", &[("op", "put")]), 2.0);
        assert_eq!(metrics.sum("up", &[]), 1.0);
        assert!(Metrics::parse("calls{op=put} 1".to_owned()).is_err());
    }
}
