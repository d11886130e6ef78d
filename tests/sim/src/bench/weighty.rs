//! Pods and node reports as large as those of a production cluster.

use jiff::Timestamp;
use serde_json::{Value, json};

/// The metadata and spec of an application's pods, with a sidecar. One is some 7 KB when listed.
pub fn template(app: &str, millicores: usize) -> Value {
    let container = |name: &str, millicores: usize, port: u16, variables: usize| {
        let env = (0..variables).map(|index| {
            let value = format!("https://{app}-{index}.internal.example.com/v2");
            json!({"name": format!("SERVICE_{index}_ENDPOINT"), "value": value})
        });
        let probe = json!({"httpGet": {"path": "/healthz", "port": port}});
        json!({
            "name": name,
            "image": format!("registry.example.com/shop/{app}-{name}:2.14.1"),
            "env": env.collect::<Vec<_>>(),
            "ports": [{"name": name, "containerPort": port}],
            "readinessProbe": probe,
            "livenessProbe": probe,
            "resources": {
                "requests": {"cpu": format!("{millicores}m"), "memory": "64Mi"},
                "limits": {"memory": "256Mi"},
            },
            "volumeMounts": [{"name": "config", "mountPath": "/etc/app"}],
        })
    };
    json!({
        "metadata": {
            "labels": {
                "app": app,
                "app.kubernetes.io/name": app,
                "app.kubernetes.io/part-of": "shop",
                "app.kubernetes.io/version": "2.14.1",
                "app.kubernetes.io/managed-by": "Helm",
            },
            "annotations": {"prometheus.io/scrape": "true", "checksum/config": "0123456789abcdef".repeat(4)},
        },
        "spec": {
            "containers": [container("main", millicores, 8080, 12), container("proxy", 10, 15000, 4)],
            "volumes": [{"name": "config", "configMap": {"name": app}}],
        },
    })
}

/// The status patch that an unchanged node sends every five minutes, with its 50 largest images.
pub fn heartbeat() -> Value {
    let images = (0..50).map(|index| {
        let name = format!("registry.example.com/shop/service-{index}");
        let names = [format!("{name}@sha256:{index:064}"), name + ":2.14.1"];
        json!({"names": names, "sizeBytes": 100_000_000 + index})
    });
    json!({"status": {
        "conditions": [{"type": "Ready", "lastHeartbeatTime": Timestamp::now()}],
        "images": images.collect::<Vec<_>>(),
    }})
}
