use std::sync::Arc;

use serde_json::{Value, from_value, json};
use strum::IntoEnumIterator;

use super::explanation::{Explanation, alert_for};
use super::*;
use crate::api::Reason;
use crate::cli::view::ClusterView;
use crate::model::Pod;

/// A cluster with the pod `web`, which has been pending for 19 minutes, in these steps.
fn view(steps: Value) -> ClusterView {
    let since = "2026-12-01T10:00:00Z";
    let unschedulable = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "lastTransitionTime": since});
    let pod = json!({
        "metadata": {"name": "web", "namespace": "default", "uid": "1"},
        "status": {"conditions": [unschedulable]},
    });
    let wait = json!({"pod": "default/web", "since": since, "steps": steps});
    let mut view = ClusterView {
        now: "2026-12-01T10:19:00Z".parse().unwrap(),
        namespace: "default".into(),
        pending: [("default/web".into(), from_value(wait).unwrap())].into(),
        ..ClusterView::default()
    };
    let pod = Pod::from_api(&from_value(pod).unwrap());
    view.snapshot.pods.push(Arc::new(pod));
    view
}

fn trouble(minute: u8, reason: &str, message: &str) -> Value {
    json!({"at": format!("2026-12-01T10:{minute:02}:00Z"), "cause": {"reason": reason, "message": message}})
}

fn explain(view: &ClusterView, object: &str) -> anyhow::Result<Explanation> {
    subjects::explain(view, &object.parse().unwrap())
}

#[test]
fn a_pods_whole_wait_is_told_while_it_lasts_once_it_has_a_node_and_when_it_is_gone() {
    let mut view = view(json!([
        trouble(1, "LimitsExceeded", "pool a is full"),
        trouble(4, "ZonalAllocationFailure", "no capacity"),
    ]));
    let explained = explain(&view, "pods/web").unwrap();
    assert_eq!(explained.reason.unwrap(), "ZonalAllocationFailure");
    assert_eq!(
        explained.runbook.unwrap(),
        "docs/runbooks/WindlassStockOut.md"
    );
    let parts = explained.wait.iter().map(|part| part.seconds);
    assert_eq!(Vec::from_iter(parts), [60.0, 180.0, 900.0]);

    let mut wait = view.pending.remove("default/web").unwrap();
    (wait.ended, wait.node) = (Some(view.now), Some("n".into()));
    view.journal.waits.push(wait);
    view.now += jiff::SignedDuration::from_hours(9);
    Arc::make_mut(&mut view.snapshot.pods[0]).node_name = Some("n".into());
    for start in ["is on node n.", "is gone."] {
        let explained = explain(&view, "pod/web").unwrap();
        let expected =
            format!("{start} It waited 19m for a node, held up by ZonalAllocationFailure.");
        assert_eq!(
            (explained.summary, explained.waited_seconds),
            (expected, Some(1140.0))
        );
        view.snapshot.pods.clear();
    }
}

#[test]
fn a_pod_that_has_long_not_been_planned_is_told_so() {
    let explained = explain(&view(json!([])), "po/web").unwrap();
    assert_eq!(explained.reason.unwrap(), "NotPlanned");
    assert!(explained.summary.contains("windlass doctor"));
}

#[test]
fn a_pod_that_shuns_every_pool_is_told_so() {
    let mut view = view(json!([]));
    let shuns = json!({"key": "karpenter.sh/nodepool", "operator": "DoesNotExist"});
    let required = json!({"nodeSelectorTerms": [{"matchExpressions": [shuns]}]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
    let pod = json!({"spec": {"containers": [], "affinity": affinity}});
    Arc::make_mut(&mut view.snapshot.pods[0]).shape =
        Pod::from_api(&from_value(pod).unwrap()).shape;
    let summary = explain(&view, "pod/web").unwrap().summary;
    assert!(summary.contains("outside every NodePool"), "{summary}");
}

#[test]
fn what_does_not_exist_is_an_error_that_names_it() {
    for object in ["pod/x", "node/x", "nodeclaim.karpenter.sh/x", "NodePool/x"] {
        assert!(
            explain(&view(json!([])), object)
                .unwrap_err()
                .to_string()
                .contains("\"x\"")
        );
    }
    for object in ["web", "pod/", "deployment/web"] {
        assert!(object.parse::<Target>().is_err());
    }
}

#[test]
fn every_runbook_that_it_points_to_exists() {
    for alert in Reason::iter().filter_map(alert_for) {
        let page = format!("{}/docs/runbooks/{alert}.md", env!("CARGO_MANIFEST_DIR"));
        assert!(std::path::Path::new(&page).is_file(), "{page}");
    }
}

#[test]
fn a_message_cannot_add_a_line_or_steer_the_terminal() {
    let shown = |message| {
        let view = view(json!([trouble(1, "LimitsExceeded", message)]));
        explain(&view, "pod/web").unwrap().to_string()
    };
    assert_eq!(shown("a\nb\u{1b}c\u{202e}d"), shown("a b c d"));
}
