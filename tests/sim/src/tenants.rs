//! Many small tenants whose rules all differ, as a strain on the planner.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::manifests::pod;

const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const NAME: &str = "kubernetes.io/metadata.name";
/// A node label that the pool must leave open for the shape "own node label".
pub const OWNER: &str = "example.com/owner";

/// Makes the pod of a tenant from its number.
pub type Shape = fn(usize) -> Value;

pub const SHAPES: [(&str, Shape); 21] = [
    ("apart by label", |n| repelling(n, others(n), HOST)),
    ("apart by mismatchLabelKeys, three sizes each", |n| {
        let mut term = selecting([is("team", "Exists", &[])]);
        term["mismatchLabelKeys"] = json!(["team"]);
        let mut pod = sized(repelling(n, term, HOST), 100 + n % 3 * 200);
        pod["metadata"]["labels"]["team"] = name(n / 3).into();
        pod
    }),
    ("apart by namespace", |n| {
        let foreign = selecting([is(NAME, "NotIn", &[&name(n), "bystanders"])]);
        let term = json!({"labelSelector": {}, "namespaceSelector": foreign["labelSelector"]});
        in_own_namespace(n, repelling(n, term, HOST))
    }),
    ("apart if possible", |n| {
        tenant(n, preferred("podAntiAffinity", over(others(n), HOST)))
    }),
    ("apart by zone", |n| repelling(n, others(n), ZONE)),
    ("apart, each of its own size", |n| {
        sized(repelling(n, others(n), HOST), 100 + n)
    }),
    ("apart from one label, each with a spread", |n| {
        let mut pod = repelling(n, selecting([web()]), HOST);
        pod["spec"]["topologySpreadConstraints"] = json!([spread(app(n), ZONE)]);
        pod
    }),
    ("spread by matchLabelKeys", |n| {
        let mut term = selecting([web()]);
        term["matchLabelKeys"] = json!(["app"]);
        spreading(n, [spread(term.clone(), ZONE), spread(term, HOST)])
    }),
    ("spread over sizes", |n| {
        spreading(n, [spread(app(n), "node.kubernetes.io/instance-type")])
    }),
    ("together by namespace", |n| {
        let own = json!({"matchLabels": {NAME: name(n)}});
        let term = json!({"labelSelector": {}, "namespaceSelector": own});
        in_own_namespace(n, drawn(n, term, HOST))
    }),
    ("each in the zone of the next", |n| {
        drawn(n, app(if n % 500 == 499 { n } else { n + 1 }), ZONE)
    }),
    ("each on the node of the next", |n| {
        drawn(n, app(if n % 20 == 19 { n } else { n + 1 }), HOST)
    }),
    ("half beside any of the rest", |n| {
        let mut pod = spreading(n, [spread(app(n), HOST)]);
        match n % 2 {
            0 => pod["metadata"]["labels"]["role"] = "leader".into(),
            _ => {
                let term = over(selecting([is("role", "In", &["leader"])]), HOST);
                pod["spec"]["affinity"] = required("podAffinity", term)["affinity"].take();
            }
        }
        pod
    }),
    ("host ports, one own and one shared", |n| {
        let mut pod = tenant(n, json!({}));
        let ports = [80, 1024 + n].map(|it| json!({"containerPort": it, "hostPort": it}));
        pod["spec"]["containers"][0]["ports"] = json!(ports);
        pod
    }),
    ("own node affinity", |n| {
        let terms = json!([{"matchExpressions": [is(HOST, "NotIn", &[&name(n)])]}]);
        let required = json!({"nodeSelectorTerms": terms});
        let nodes = json!({"requiredDuringSchedulingIgnoredDuringExecution": required});
        tenant(n, json!({"affinity": {"nodeAffinity": nodes}}))
    }),
    ("own node label", |n| {
        tenant(n, json!({"nodeSelector": {OWNER: name(n)}}))
    }),
    ("overlapping anti-affinities", |n| {
        repelling(n, selecting([is("tier", "In", &["web", &name(n)])]), HOST)
    }),
    ("overlapping spreads", |n| {
        spreading(n, [spread(others(n), ZONE), spread(others(n), HOST)])
    }),
    ("overlapping affinities", |n| {
        drawn(n, selecting([is("tier", "In", &["web", &name(n)])]), HOST)
    }),
    ("all apart from one workload", |n| {
        let mut term = selecting([is("app", "In", &["bystander", &name(n)])]);
        term["namespaces"] = json!(["bystanders"]);
        repelling(n, term, HOST)
    }),
    ("generated", |n| generated(n as u64, n, n + 1)),
];

fn name(n: usize) -> String {
    format!("t{n}")
}

/// A pod labelled `app: tN` and `tier: web`.
fn tenant(n: usize, spec: Value) -> Value {
    let mut pod = pod(&name(n), "100m", spec);
    pod["metadata"]["labels"]["tier"] = "web".into();
    pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name(n), "uid": name(n), "controller": true}]);
    pod
}

fn sized(mut pod: Value, mebibytes: usize) -> Value {
    let requests = &mut pod["spec"]["containers"][0]["resources"]["requests"];
    requests["memory"] = format!("{mebibytes}Mi").into();
    pod
}

fn in_own_namespace(n: usize, mut pod: Value) -> Value {
    pod["metadata"]["namespace"] = name(n).into();
    pod
}

fn is(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": operator, "values": values})
}

fn web() -> Value {
    is("tier", "In", &["web"])
}

fn selecting(expressions: impl IntoIterator<Item = Value>) -> Value {
    json!({"labelSelector": {"matchExpressions": Vec::from_iter(expressions)}})
}

fn app(n: usize) -> Value {
    selecting([is("app", "In", &[&name(n)])])
}

fn others(n: usize) -> Value {
    selecting([is("app", "Exists", &[]), is("app", "NotIn", &[&name(n)])])
}

fn over(mut term: Value, key: &str) -> Value {
    term["topologyKey"] = key.into();
    term
}

fn required(kind: &str, term: Value) -> Value {
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

fn preferred(kind: &str, term: Value) -> Value {
    let terms = json!([{"weight": 1, "podAffinityTerm": term}]);
    json!({"affinity": {kind: {"preferredDuringSchedulingIgnoredDuringExecution": terms}}})
}

fn repelling(n: usize, term: Value, key: &str) -> Value {
    tenant(n, required("podAntiAffinity", over(term, key)))
}

fn drawn(n: usize, term: Value, key: &str) -> Value {
    tenant(n, required("podAffinity", over(term, key)))
}

fn spread(term: Value, key: &str) -> Value {
    let mut spread = over(term, key);
    (spread["maxSkew"], spread["whenUnsatisfiable"]) = (1.into(), "DoNotSchedule".into());
    spread
}

fn spreading(n: usize, spreads: impl IntoIterator<Item = Value>) -> Value {
    tenant(
        n,
        json!({"topologySpreadConstraints": Vec::from_iter(spreads)}),
    )
}

/// The pod of tenant `n` with labels and rules that follow from `seed`. Its selectors name tenants
/// below `tenants`.
pub fn generated(seed: u64, n: usize, tenants: usize) -> Value {
    let rng = &mut StdRng::seed_from_u64(seed);
    let mut pod = tenant(n, json!({}));
    let labels = &mut pod["metadata"]["labels"];
    labels["tier"] = ["web", "db"][rng.random_range(0..2)].into();
    if rng.random_bool(0.7) {
        labels["team"] = name(n / 3).into();
    }
    pod["metadata"]["namespace"] = name(n % tenants.isqrt().max(2)).into();
    for _ in 0..rng.random_range(1..=3) {
        let key = if rng.random_bool(0.85) { HOST } else { ZONE };
        let mut term = over(generated_selector(rng, n, tenants), key);
        let (kind, spec) = (rng.random_range(0..12), &mut pod["spec"]);
        if kind < 8 {
            let space = name(rng.random_range(0..tenants.isqrt().max(2)));
            let spaces = |operator| selecting([is(NAME, operator, &[&space])]);
            match rng.random_range(0..8) {
                0 => term["namespaces"] = json!([space, name(0)]),
                1 => term["namespaceSelector"] = spaces("In")["labelSelector"].take(),
                2 | 3 => term["namespaceSelector"] = spaces("NotIn")["labelSelector"].take(),
                4 | 5 => term["namespaceSelector"] = json!({}),
                _ => {}
            }
            if rng.random_bool(0.3) {
                term["mismatchLabelKeys"] = json!(["team"]);
            } else if rng.random_bool(0.2) {
                term["matchLabelKeys"] = json!(["team"]);
            }
        }
        let (rule, strength) = match kind {
            0..=4 => ("podAntiAffinity", "required"),
            5 => ("podAntiAffinity", "preferred"),
            6 => ("podAffinity", "required"),
            7 => ("podAffinity", "preferred"),
            8 | 9 => {
                spec["topologySpreadConstraints"] = json!([spread(term, key)]);
                continue;
            }
            10 => {
                let port = 80 + rng.random_range(0..tenants.isqrt());
                let ip = ["0.0.0.0", "10.0.0.1", "10.0.0.2"][rng.random_range(0..3)];
                let port = json!({"containerPort": port, "hostPort": port, "hostIP": ip});
                spec["containers"][0]["ports"] = json!([port]);
                continue;
            }
            _ => {
                let cores = [2, 4, 8][rng.random_range(0..3)].to_string();
                spec["nodeSelector"] = json!({"karpenter.azure.com/sku-cpu": cores});
                continue;
            }
        };
        if strength == "preferred" {
            term = json!({"weight": 1, "podAffinityTerm": term});
        }
        let field = format!("{strength}DuringSchedulingIgnoredDuringExecution");
        match &mut spec["affinity"][rule][field] {
            Value::Array(terms) => terms.push(term),
            none => *none = json!([term]),
        }
    }
    pod
}

fn generated_selector(rng: &mut StdRng, n: usize, tenants: usize) -> Value {
    let (own, other) = (name(n), name(rng.random_range(0..tenants)));
    let positive = match rng.random_range(0..6) {
        0 => vec![],
        1 | 2 => vec![is("app", "Exists", &[])],
        3 => vec![web()],
        4 => vec![is("app", "In", &[&own, &other])],
        _ => vec![is("team", "Exists", &[]), is("tier", "In", &["db", &own])],
    };
    let negative = match rng.random_range(0..6) {
        0 => vec![],
        1 | 2 => vec![is("app", "NotIn", &[&own])],
        3 => vec![is("app", "NotIn", &[&other, &name(0)])],
        4 => vec![is("app", "NotIn", &[&own]), is("tier", "NotIn", &["db"])],
        _ => vec![is("team", "DoesNotExist", &[])],
    };
    selecting(positive.into_iter().chain(negative))
}
