//! The pauses that people have ordered. While one lasts, windlass chooses no node for removal.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};

use crate::api::conditions::INITIALIZED;
use crate::api::{NodeClaim, text};

/// It has one entry for each [`scope_key`], with a [`Pause`] as JSON.
pub const CONFIG_MAP: &str = "windlass-pause";
const CLUSTER: &str = "cluster";
const POOL: &str = "pool.";
/// What people wrote is cut to this many characters, since events and holds repeat it.
pub const LONGEST_TEXT: usize = 200;

/// The ConfigMap key for one pool, or with `None` for the cluster.
pub fn scope_key(pool: Option<&str>) -> String {
    pool.map_or(CLUSTER.into(), |pool| format!("{POOL}{pool}"))
}

/// The reverse of [`scope_key`]. `None` for any other key.
pub fn scope_of(key: &str) -> Option<Option<&str>> {
    match key.strip_prefix(POOL) {
        Some("") => None,
        None => (key == CLUSTER).then_some(None),
        pool => Some(pool),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pause {
    /// `None` for the whole cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    /// `None` only with a `fault`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub by: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// Why the record cannot be read. Someone may have meant a pause, so this is one with no end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

/// By the key of each one's entry. Some may have ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Pauses(pub BTreeMap<String, Pause>);

fn short(words: impl fmt::Display) -> String {
    text::line(words).chars().take(LONGEST_TEXT).collect()
}

impl Pause {
    /// Reads one entry. One whose key names no scope pauses the cluster.
    fn read(key: &str, entry: &str) -> Self {
        let scope = scope_of(key);
        let read = match (scope, serde_json::from_str::<Self>(entry)) {
            (None, _) => Err(format!("its key is neither {CLUSTER} nor {POOL}NAME")),
            (_, Err(error)) => Err(short(error)),
            (_, Ok(Self { until: None, .. })) => Err("it has no `until`".into()),
            (_, Ok(pause)) => Ok(pause),
        };
        let pool: Option<String> = scope.flatten().map(Into::into);
        let flag = (pool.as_ref()).map_or(String::new(), |pool| format!(" --pool {pool}"));
        match read {
            Ok(pause) => Self {
                pool,
                by: short(&pause.by),
                reason: short(&pause.reason),
                fault: None,
                ..pause
            },
            Err(why) => Self {
                pool,
                fault: Some(format!(
                    "the entry {key} of ConfigMap {CONFIG_MAP} is damaged ({why}); `windlass resume{flag}` removes it"
                )),
                ..Self::default()
            },
        }
    }

    pub fn is_in_force(&self, now: Timestamp) -> bool {
        self.end() > now
    }

    pub fn end(&self) -> Timestamp {
        self.until.unwrap_or(Timestamp::MAX)
    }

    /// `the cluster` or `NodePool NAME`.
    pub fn scope(&self) -> String {
        (self.pool.as_ref()).map_or("the cluster".into(), |pool| format!("NodePool {pool}"))
    }
}

impl fmt::Display for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "removals in {} are paused", self.scope())?;
        if let Some(fault) = &self.fault {
            return write!(f, " with no end, because {fault}");
        }
        write!(f, " until {:.0}", self.end())?;
        if !self.by.is_empty() {
            write!(f, " by {}", self.by)?;
        }
        if !self.reason.is_empty() {
            write!(f, ": {}", self.reason)?;
        }
        Ok(())
    }
}

impl Pauses {
    pub fn from_api(map: &ConfigMap) -> Self {
        let texts = (map.data.iter().flatten()).map(|(key, entry)| (key, entry.as_str()));
        let binary = map.binary_data.iter().flatten().map(|(key, _)| (key, ""));
        let entries = texts.chain(binary);
        Self((entries.map(|(key, entry)| (key.clone(), Pause::read(key, entry)))).collect())
    }

    /// What holds while the daemon is refused the ConfigMap.
    pub fn forbidden() -> Self {
        let fault = Some(format!(
            "windlass may not list and watch ConfigMap {CONFIG_MAP}; upgrade the chart"
        ));
        let pause = Pause {
            fault,
            ..Pause::default()
        };
        Self([(CLUSTER.into(), pause)].into())
    }

    pub fn in_force(&self, now: Timestamp) -> impl Iterator<Item = &Pause> {
        self.0.values().filter(move |pause| pause.is_in_force(now))
    }

    /// The pause that holds this pool's nodes longest. Only the cluster's holds a node of no pool.
    pub fn of_pool(&self, pool: Option<&str>, now: Timestamp) -> Option<&Pause> {
        self.in_force(now)
            .filter(|pause| pause.pool.is_none() || pause.pool.as_deref() == pool)
            .max_by_key(|pause| pause.end())
    }

    /// The pause that holds this claim. None holds a launch that has not finished, or a removal
    /// that has begun.
    pub fn of_claim(&self, claim: &NodeClaim, now: Timestamp) -> Option<&Pause> {
        self.of_pool(claim.pool(), now)
            .filter(|_| claim.conditions().is_true(INITIALIZED) && claim.is_staying())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// For pools `a` and `b` and for no pool: the second at which the pause ends, or -1 for never.
    fn ends(map: Value) -> [Option<i64>; 3] {
        let pauses = Pauses::from_api(&serde_json::from_value(map).unwrap());
        let now = Timestamp::from_second(10).unwrap();
        [Some("a"), Some("b"), None].map(|pool| {
            let pause = pauses.of_pool(pool, now)?;
            assert_eq!(pause.fault.is_some(), pause.until.is_none());
            Some(pause.until.map_or(-1, |end| end.as_second()))
        })
    }

    #[test]
    fn a_pause_covers_its_scope_until_its_end_and_a_damaged_one_has_no_end() {
        let until = |second| json!({"until": Timestamp::from_second(second).unwrap()}).to_string();
        let (never, only_a) = ([Some(-1); 3], [Some(-1), None, None]);
        let newer = r#"{"until": "1970-01-01T00:00:20Z", "pool": "b", "ticket": 7}"#;
        for (data, expected) in [
            (json!({}), [None; 3]),
            (json!({"cluster": until(10)}), [None; 3]),
            (json!({"cluster": until(11)}), [Some(11); 3]),
            (json!({"pool.a": until(20)}), [Some(20), None, None]),
            (json!({"pool.a": newer}), [Some(20), None, None]),
            (
                json!({"cluster": until(20), "pool.a": until(30), "pool.b": until(15)}),
                [Some(30), Some(20), Some(20)],
            ),
            (json!({"pool.a": "2h"}), only_a),
            (json!({"pool.a": "{}"}), only_a),
            (json!({"pool.a": r#"{"until": "noon"}"#}), only_a),
            (json!({"cluster": ""}), never),
            (json!({"a": until(5)}), never),
            (json!({"pool.": until(20)}), never),
        ] {
            assert_eq!(ends(json!({"data": data})), expected, "{data}");
        }
        assert_eq!(ends(json!({"binaryData": {"pool.a": "AA=="}})), only_a);
    }

    #[test]
    fn what_people_wrote_stays_one_short_line() {
        let reason = format!("a\n\u{1b}{}", "x".repeat(999));
        let entry = json!({"until": "2027-01-01T00:00:00Z", "by": "ana", "reason": reason});
        assert_eq!(
            Pause::read("pool.a", &entry.to_string()).to_string(),
            format!(
                "removals in NodePool a are paused until 2027-01-01T00:00:00Z by ana: a  {}",
                "x".repeat(LONGEST_TEXT - 3)
            )
        );
    }
}
