//! Status conditions: their types, and the one way to set them.

use std::fmt::Display;
use std::ops::Deref;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::schema::QUALIFIED_NAME;

pub const READY: &str = "Ready";
/// On pools and classes.
pub const VALIDATION_SUCCEEDED: &str = "ValidationSucceeded";

pub const NODE_CLASS_READY: &str = "NodeClassReady";
pub const NODE_REGISTRATION_HEALTHY: &str = "NodeRegistrationHealthy";
/// Informative: False while the pool allows no offering, or some that it allows are being avoided.
pub const OFFERINGS_AVAILABLE: &str = "OfferingsAvailable";
/// Informative: False while prices are estimates because the price API does not answer.
pub const PRICES_CURRENT: &str = "PricesCurrent";

pub const LAUNCHED: &str = "Launched";
pub const REGISTERED: &str = "Registered";
pub const INITIALIZED: &str = "Initialized";
pub const DRIFTED: &str = "Drifted";
pub const CONSOLIDATABLE: &str = "Consolidatable";
pub const DISRUPTION_REASON: &str = "DisruptionReason";
pub const DRAINED: &str = "Drained";
pub const VOLUMES_DETACHED: &str = "VolumesDetached";
pub const INSTANCE_TERMINATING: &str = "InstanceTerminating";
pub const CONSISTENT_STATE_FOUND: &str = "ConsistentStateFound";
/// On a claim, and present only while False: one of the claim's writes to Kubernetes is being
/// refused.
pub const WRITES_ACCEPTED: &str = "WritesAccepted";

pub const IMAGES_READY: &str = "ImagesReady";
pub const SUBNETS_READY: &str = "SubnetsReady";
pub const KUBERNETES_VERSION_READY: &str = "KubernetesVersionReady";
pub const LOCAL_DNS_READY: &str = "LocalDNSReady";
/// Present, and part of `Ready`, only on a class that names a group.
pub const RESERVATION_GROUP_READY: &str = "CapacityReservationGroupReady";

/// What `Ready` combines on a pool.
pub const POOL_READY: [&str; 2] = [VALIDATION_SUCCEEDED, NODE_CLASS_READY];
/// What `Ready` combines on a claim.
pub const CLAIM_READY: [&str; 3] = [LAUNCHED, REGISTERED, INITIALIZED];
/// What `Ready` combines on a class.
pub const CLASS_READY: [&str; 5] = [
    VALIDATION_SUCCEEDED,
    KUBERNETES_VERSION_READY,
    IMAGES_READY,
    SUBNETS_READY,
    LOCAL_DNS_READY,
];

/// The longest message. It is far below the schema's limit, because every watcher holds a copy.
const LONGEST_MESSAGE: usize = 4096;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, strum::Display,
)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    #[serde(rename = "type")]
    #[schemars(length(max = 316), extend("pattern" = QUALIFIED_NAME))]
    pub type_: String,
    /// Whether it holds.
    pub status: ConditionStatus,
    /// Why, in one word that scripts can match.
    #[serde(default)]
    #[schemars(length(max = 1024), extend("default" = null, "pattern" = "^([A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?)?$"))]
    pub reason: String,
    /// Why, for people.
    #[serde(default)]
    #[schemars(length(max = 32768), extend("default" = null))]
    pub message: String,
    /// When the status last changed.
    #[serde(deserialize_with = "time_or_epoch")]
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub last_transition_time: Timestamp,
    /// The generation of the object that this was judged on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub observed_generation: Option<i64>,
}

/// The API server admits times that a `Timestamp` cannot hold; one must not make its object
/// unreadable.
fn time_or_epoch<'de, D: Deserializer<'de>>(input: D) -> Result<Timestamp, D::Error> {
    Ok(time_if_valid(input)?.unwrap_or_default())
}

pub(super) fn time_if_valid<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Timestamp>, D::Error> {
    Ok(Option::<String>::deserialize(input)?.and_then(|text| text.parse().ok()))
}

impl Condition {
    /// A condition for [`Conditions::set`], which stamps its time and generation.
    pub fn new(
        type_: &str,
        status: ConditionStatus,
        reason: impl Display,
        message: impl Into<String>,
    ) -> Self {
        Self {
            type_: type_.to_owned(),
            status,
            reason: reason.to_string(),
            message: message.into(),
            last_transition_time: Timestamp::UNIX_EPOCH,
            observed_generation: None,
        }
    }

    /// A plain `True`, whose reason is its type.
    pub fn met(type_: &str) -> Self {
        Self::new(type_, ConditionStatus::True, type_, "")
    }

    pub fn unmet(type_: &str, reason: impl Display, message: impl Into<String>) -> Self {
        Self::new(type_, ConditionStatus::False, reason, message)
    }

    pub fn unknown(type_: &str, reason: impl Display, message: impl Into<String>) -> Self {
        Self::new(type_, ConditionStatus::Unknown, reason, message)
    }

    pub fn is_true(&self) -> bool {
        self.status == ConditionStatus::True
    }
}

/// What is known about the object, one entry per type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, type_: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.type_ == type_)
    }

    pub fn is_true(&self, type_: &str) -> bool {
        self.true_since(type_).is_some()
    }

    pub fn true_since(&self, type_: &str) -> Option<Timestamp> {
        self.get(type_)
            .filter(|c| c.is_true())
            .map(|c| c.last_transition_time)
    }

    /// Stores `condition`, and tells whether anything changed.
    ///
    /// The transition time moves only with the status, because deadlines are read from it. It is
    /// kept in whole seconds, as other clients would write it back.
    pub fn set(
        &mut self,
        mut condition: Condition,
        generation: Option<i64>,
        now: Timestamp,
    ) -> bool {
        condition.observed_generation = generation;
        condition
            .message
            .truncate(condition.message.floor_char_boundary(LONGEST_MESSAGE));
        // The schemas refuse a whole status over one odd reason, and some come from Azure.
        condition
            .reason
            .retain(|c| c.is_ascii_alphanumeric() || c == '_');
        condition.reason.truncate(1024);
        if !condition
            .reason
            .starts_with(|c: char| c.is_ascii_alphabetic())
        {
            condition.reason = "Unspecified".to_owned();
        }
        let old = self.get(&condition.type_);
        condition.last_transition_time = match old {
            Some(old) if old.status == condition.status => old.last_transition_time,
            _ => Timestamp::from_second(now.as_second()).unwrap_or(now),
        };
        if old == Some(&condition) {
            return false;
        }
        self.remove(&condition.type_);
        self.0.push(condition);
        self.0.sort_by(|a, b| a.type_.cmp(&b.type_));
        true
    }

    /// Removes a condition, and returns whether it was there.
    pub fn remove(&mut self, type_: &str) -> bool {
        let before = self.0.len();
        self.0.retain(|condition| condition.type_ != type_);
        self.0.len() != before
    }

    /// Sets `Ready` from `parts`: it takes the status, reason and message of the first that is
    /// False, else of the first that is not True.
    pub fn set_ready(&mut self, parts: &[&str], generation: Option<i64>, now: Timestamp) -> bool {
        let unmet = || {
            parts
                .iter()
                .filter(|part| !self.is_true(part))
                .map(|part| match self.get(part) {
                    Some(found) => {
                        Condition::new(READY, found.status, &found.reason, &found.message)
                    }
                    None => Condition::unknown(
                        READY,
                        "AwaitingReconciliation",
                        format!("{part} is not known yet"),
                    ),
                })
        };
        let ready = unmet()
            .find(|condition| condition.status == ConditionStatus::False)
            .or_else(|| unmet().next())
            .unwrap_or_else(|| Condition::met(READY));
        self.set(ready, generation, now)
    }
}

impl Deref for Conditions {
    type Target = [Condition];

    fn deref(&self) -> &[Condition] {
        &self.0
    }
}

/// The conditions of an object that has no status yet.
pub(super) static NONE: Conditions = Conditions::new();

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::new(second, 500).unwrap()
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let mut all = Conditions::new();
        assert!(all.set(Condition::unknown(LAUNCHED, "A", "one"), Some(1), at(10)));
        assert!(!all.set(Condition::unknown(LAUNCHED, "A", "one"), Some(1), at(20)));
        assert!(all.set(Condition::unknown(LAUNCHED, "B", "two"), Some(1), at(30)));
        assert_eq!(all[0].last_transition_time.as_second(), 10);
        assert!(all.set(Condition::met(LAUNCHED), Some(1), at(40)));
        assert_eq!(all.true_since(LAUNCHED), Timestamp::from_second(40).ok());
    }

    #[test]
    fn ready_repeats_the_worst_of_its_parts() {
        let mut all = Conditions::new();
        all.set(Condition::unknown(LAUNCHED, "Waiting", ""), None, at(0));
        all.set(
            Condition::unmet(REGISTERED, "Twice", "two Nodes"),
            None,
            at(0),
        );
        all.set_ready(&CLAIM_READY, None, at(0));
        let ready = all.get(READY).unwrap();
        assert_eq!(
            (ready.status, &*ready.reason, &*ready.message),
            (ConditionStatus::False, "Twice", "two Nodes")
        );
        for part in CLAIM_READY {
            all.set(Condition::met(part), None, at(0));
        }
        all.set_ready(&CLAIM_READY, None, at(0));
        assert!(all.is_true(READY));
    }

    #[test]
    fn odd_reasons_and_long_messages_are_made_storable() {
        let mut all = Conditions::new();
        all.set(
            Condition::unmet(READY, "Bad request!", "€".repeat(20_000)),
            None,
            at(0),
        );
        assert_eq!(
            (&*all[0].reason, all[0].message.len()),
            ("Badrequest", 4095)
        );
        all.set(Condition::unmet(READY, "", ""), None, at(0));
        assert_eq!(all[0].reason, "Unspecified");
    }
}
