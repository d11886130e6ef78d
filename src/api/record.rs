//! What windlass remembers about a claim.
//!
//! The published CRDs prune unknown status fields and freeze a claim's spec, so this lives in one
//! annotation, as JSON. Every field is optional: a claim that Karpenter or a user made has none.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Reason;

pub const ANNOTATION: &str = "windlass.dev/record";
/// The W3C trace context of the claim's launch. It has its own annotation so that people can find
/// it.
pub const TRACEPARENT: &str = "windlass.dev/traceparent";
/// The trace context of the claim's removal.
pub const REMOVAL_TRACEPARENT: &str = "windlass.dev/removal-traceparent";
/// `size/zone/capacity-type`, stored before the PUT so that a repeat asks for the same machine.
pub const OFFERING: &str = "windlass.dev/offering";

/// On a replacement, the reason for which the nodes that it replaces are going.
pub const REPLACES: &str = "windlass.dev/replaces";

/// When each phase of a claim ended, and why the claim is being removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// When the longest-waiting pod planned for this claim was first found unschedulable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested: Option<Timestamp>,
    /// When the planning pass began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub planning: Option<Timestamp>,
    /// When the offering was stored on the claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prepared: Option<Timestamp>,
    /// When the create first left for Azure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<Timestamp>,
    /// When Azure was seen to have taken the create.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registered: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub initialized: Option<Timestamp>,
    /// When the last pod and volume had left, so that the machine could be deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drained: Option<Timestamp>,
    /// For a claim that is younger than its Node: since when its pool has owned it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owned_since: Option<Timestamp>,
    /// Whether the node was Ready in time. Stored so that a restart does not count it again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_verdict: Option<SloVerdict>,
    /// Whether the removal ended in time; only `Late` is ever stored, as the claim then goes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removal_verdict: Option<SloVerdict>,
    /// Why the launch was given up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Cause>,
    /// Why windlass deleted the claim; absent when someone else did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removal: Option<Cause>,
    /// Whether the node ever had a pod other than a daemon. It is set when the removal begins, unless
    /// that cannot be known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub had_pod: Option<bool>,
    /// The hourly price of the VM and its OS disk when it was chosen, in USD, before commitments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub price: Option<f64>,
    /// The OS disk's part of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_price: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SloVerdict {
    InTime,
    Late,
    Failed,
}

/// A reason, and the message that explains it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
    /// Azure's error code, when the cause is Azure's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// When a pod gets no node: the pool that would launch one but for this cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
}

impl Cause {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
            code: None,
            pool: None,
        }
    }

    /// The same cause, with at most this many characters of its message.
    pub fn shortened(&self, characters: usize) -> Self {
        Self {
            message: self.message.chars().take(characters).collect(),
            ..self.clone()
        }
    }
}

impl Record {
    /// Reads the record from a claim's annotations. A damaged one reads as empty: it only feeds
    /// telemetry and deadlines, which then start from the claim's own timestamps.
    pub fn read(annotations: &BTreeMap<String, String>) -> Self {
        annotations
            .get(ANNOTATION)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }

    /// Whether the claim's deletion has been decided, though it may not have been written yet.
    pub fn is_given_up(&self) -> bool {
        self.failure.is_some() || self.removal.is_some()
    }

    /// For a machine that never had a pod: what it has cost by `now`, in USD before commitments. A
    /// create that Azure failed made no machine.
    pub fn cost_in_vain(&self, now: Timestamp) -> Option<f64> {
        let failed_in_azure = self.failure.as_ref().is_some_and(|it| it.code.is_some());
        let ran = self.registered.is_some() || !failed_in_azure;
        let since = self
            .accepted
            .filter(|_| ran && self.had_pod == Some(false))?;
        let hours = now.duration_since(since).as_secs_f64().max(0.0) / 3600.0;
        Some(hours * self.price.unwrap_or(0.0))
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_machine_that_ran_and_had_no_pod_was_bought_in_vain() {
        let timeout = json!({"reason": "RegistrationTimeout", "message": ""});
        let sold_out =
            json!({"reason": "AllocationFailure", "message": "", "code": "AllocationFailed"});
        for (field, value, expected) in [
            ("hadPod", json!(false), Some(0.25)),
            ("hadPod", json!(true), None),
            ("hadPod", json!(null), None),
            ("accepted", json!(null), None),
            ("failure", timeout, Some(0.25)),
            ("failure", sold_out, None),
        ] {
            let mut record =
                json!({"accepted": Timestamp::UNIX_EPOCH, "price": 0.5, "hadPod": false});
            record[field] = value;
            let read: Record = serde_json::from_value(record.clone()).unwrap();
            let now = Timestamp::from_second(1800).unwrap();
            assert_eq!(read.cost_in_vain(now), expected, "{record}");
        }
    }
}
