//! Kubernetes Events, with repeats suppressed. Publishing never waits and never fails a pass.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Api, ObjectMeta};
use kube::{Client, Resource};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::write::post_params;
use crate::api::record::Cause;
use crate::api::{ConditionStatus, Conditions};
use crate::model::{Node, Pod};

/// Users filter on `source=karpenter`, so the component keeps that name.
pub const COMPONENT: &str = "karpenter";
/// The reason of the event on a pod for which nothing can be launched.
pub const FAILED_SCHEDULING: &str = "FailedScheduling";
/// The reason of the event on a claim whose launch has failed, and on its pods.
pub const LAUNCH_FAILED: &str = "LaunchFailed";
/// How long the same event is not repeated, unless its publisher says otherwise.
pub const REPEAT_AFTER: Duration = Duration::from_secs(120);
const BACKLOG: usize = 2048;
/// Events on their way together, so that one that gets no answer holds no other back.
const AT_ONCE: usize = 4;
const LONGEST_MESSAGE: usize = 1024;
/// Routine events are dropped past this rate, which keeps a burst of nodes from loading the API
/// server with its events. Warnings about pods, of which there may be tens of thousands,
/// have a second allowance of the same size. Other warnings are only limited by the backlog.
const ROUTINE: Quota =
    Quota::per_second(NonZeroU32::new(5).unwrap()).allow_burst(NonZeroU32::new(200).unwrap());

/// What an event is about.
#[derive(Clone)]
pub struct Subject(ObjectReference);

impl Subject {
    pub fn of<K: Resource<DynamicType = ()>>(object: &K) -> Self {
        Self(ObjectReference {
            resource_version: None,
            ..object.object_ref(&())
        })
    }

    pub fn pod(pod: &Pod) -> Self {
        Self::core("Pod", Some(pod.namespace()), &pod.name, &pod.uid)
    }

    pub fn node(node: &Node) -> Self {
        Self::core("Node", None, &node.name, &node.uid)
    }

    fn core(kind: &str, namespace: Option<&str>, name: &str, uid: &str) -> Self {
        Self(ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(kind.into()),
            namespace: namespace.map(Into::into),
            name: Some(name.into()),
            uid: Some(uid.into()),
            ..ObjectReference::default()
        })
    }
}

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
pub enum Severity {
    Normal,
    Warning,
}

struct EventFilter {
    /// Until when each event is held back, by the hash of its subject and words.
    recent: Mutex<HashMap<u64, Instant>>,
    hasher: RandomState,
    routine: DefaultDirectRateLimiter,
    about_pods: DefaultDirectRateLimiter,
}

#[derive(Clone)]
pub struct Events {
    shared: Arc<EventFilter>,
    backlog: mpsc::Sender<Event>,
}

impl Events {
    /// Returns the handle and the task that sends.
    pub fn new(client: Client) -> (Self, impl Future<Output = anyhow::Result<()>>) {
        let (events, mut waiting) = Self::unsent();
        let send = async move {
            let record = |event: Event| {
                let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
                let api = Api::<Event>::namespaced(client.clone(), namespace);
                async move {
                    if let Err(error) = api.create(&post_params(), &event).await {
                        tracing::warn!(%error, reason = event.reason, "could not record an event");
                    }
                }
            };
            let events = futures::stream::poll_fn(|context| waiting.poll_recv(context));
            events.for_each_concurrent(AT_ONCE, record).await;
            Ok(())
        };
        (events, send)
    }

    fn unsent() -> (Self, mpsc::Receiver<Event>) {
        let (backlog, waiting) = mpsc::channel(BACKLOG);
        let shared = Arc::new(EventFilter {
            recent: Mutex::default(),
            hasher: RandomState::new(),
            routine: RateLimiter::direct(ROUTINE),
            about_pods: RateLimiter::direct(ROUTINE),
        });
        (Self { shared, backlog }, waiting)
    }

    pub fn normal(&self, subject: Subject, reason: &str, message: impl Into<String>) {
        self.publish(
            subject,
            Severity::Normal,
            reason,
            message.into(),
            REPEAT_AFTER,
        );
    }

    pub fn warning(&self, subject: Subject, reason: &str, message: impl Into<String>) {
        self.publish(
            subject,
            Severity::Warning,
            reason,
            message.into(),
            REPEAT_AFTER,
        );
    }

    /// Publishes a warning whose message begins with the cause's reason.
    pub fn failure(&self, subject: Subject, reason: &str, cause: &Cause, repeat_after: Duration) {
        let message = format!("{}: {}", cause.reason, cause.message);
        self.publish(subject, Severity::Warning, reason, message, repeat_after);
    }

    /// Tells a pod which claim or Node it was planned onto.
    pub fn nominated(&self, pod: &Pod, target: &str) {
        let message = format!("Pod should schedule on: {target}");
        self.normal(Subject::pod(pod), "Nominated", message);
    }

    /// Raises an event, named after the condition, for each that has turned True or False.
    pub fn conditions(&self, subject: Subject, old: &Conditions, new: &Conditions) {
        for condition in new
            .iter()
            .filter(|condition| condition.status != ConditionStatus::Unknown)
        {
            if old
                .get(&condition.type_)
                .is_none_or(|old| old.status != condition.status)
            {
                let message = format!(
                    "{} is {:?}. {}",
                    condition.type_, condition.status, condition.message
                );
                self.normal(subject.clone(), &condition.type_, message.trim_end());
            }
        }
    }

    /// Publishes unless the subject has had the same reason and message within `repeat_after`.
    pub fn publish(
        &self,
        Subject(subject): Subject,
        severity: Severity,
        reason: &str,
        mut message: String,
        repeat_after: Duration,
    ) {
        let key = self
            .shared
            .hasher
            .hash_one((&subject.uid, &subject.name, reason, &message));
        let now = Instant::now();
        let mut recent = self.shared.recent.lock();
        if recent.get(&key).is_some_and(|until| now < *until) {
            return;
        }
        let allowance = match (severity, subject.kind.as_deref()) {
            (Severity::Normal, _) => Some(&self.shared.routine),
            (_, Some("Pod")) => Some(&self.shared.about_pods),
            _ => None,
        };
        // Rate-limited events leave half the backlog to the other warnings.
        if allowance.is_some_and(|it| self.backlog.capacity() < BACKLOG / 2 || it.check().is_err())
        {
            return;
        }
        let Ok(slot) = self.backlog.try_reserve() else {
            return;
        };
        if recent.len() == recent.capacity() {
            recent.retain(|_, until| now < *until);
        }
        recent.insert(key, now + repeat_after);
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        slot.send(event(subject, severity, reason, message));
    }
}

fn event(subject: ObjectReference, severity: Severity, reason: &str, message: String) -> Event {
    let now = Timestamp::now();
    let name = subject.name.as_deref().unwrap_or_default();
    // The name with its suffix has to stay a DNS name of at most 253 characters.
    let stem = name[..name.floor_char_boundary(230)].trim_end_matches(['.', '-']);
    Event {
        metadata: ObjectMeta {
            name: Some(format!("{stem}.{:x}", now.as_nanosecond())),
            namespace: Some(
                subject
                    .namespace
                    .clone()
                    .unwrap_or_else(|| "default".into()),
            ),
            ..ObjectMeta::default()
        },
        involved_object: subject,
        type_: Some(<&str>::from(severity).into()),
        reason: Some(reason.into()),
        message: Some(message),
        source: Some(EventSource {
            component: Some(COMPONENT.into()),
            host: None,
        }),
        reporting_component: Some(COMPONENT.into()),
        first_timestamp: Some(Time(now)),
        last_timestamp: Some(Time(now)),
        count: Some(1),
        ..Event::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_unschedulable_pods_neither_flood_nor_silence_other_warnings() {
        let (events, mut waiting) = Events::unsent();
        for index in 0..3 * BACKLOG {
            let pod = Subject::core("Pod", Some("a"), &index.to_string(), "uid");
            events.warning(pod, "FailedScheduling", "no pool fits");
        }
        events.warning(
            Subject::core("Node", None, "n", "uid"),
            "FailedDraining",
            "held",
        );
        let sent: Vec<_> = std::iter::from_fn(|| waiting.try_recv().ok()).collect();
        assert!((200..BACKLOG / 2).contains(&sent.len()), "{}", sent.len());
        assert_eq!(
            sent.last().unwrap().reason.as_deref(),
            Some("FailedDraining")
        );
    }
}
