//! The API server's rules for pods and workloads, as far as manifests commonly break them.

use std::collections::HashSet;

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use serde_json::Value;

use super::field::Field;
use super::fields::Fault;
use super::schema;
use crate::api::{labels, quantity};
use crate::model::requirements::{Labels, Requirements};

type Checked = Result<(), Fault>;

/// Checks an object whose fields have been read, and so have the right types.
pub fn check(kind: &str, object: &Value) -> Checked {
    let root = Field::root(object);
    let (spec, namespace) = (root.get("spec"), root.get("metadata/namespace"));
    if !namespace.text().is_empty() {
        dns_label(&namespace)?;
    }
    label_map(&root.get("metadata/labels"))?;
    match kind {
        "Pod" => pod(&spec, HashSet::new()),
        "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet" => {
            selector(&spec)?;
            template(&spec, &["", "Always"], "must be Always")?;
            let rolling = spec.get("strategy/rollingUpdate");
            let is_zero = |key| rolling.value[key] == 0 || rolling.value[key] == "0%";
            let is_stuck = is_zero("maxSurge") && is_zero("maxUnavailable");
            rolling.require(!is_stuck, "maxSurge and maxUnavailable cannot both be 0")
        }
        "ReplicationController" => template(&spec, &["", "Always"], "must be Always"),
        "Job" => template(&spec, &["Never", "OnFailure"], "must be Never or OnFailure"),
        "PodDisruptionBudget" => {
            let both = spec.get("minAvailable").is_set() && spec.get("maxUnavailable").is_set();
            spec.require(!both, "minAvailable and maxUnavailable cannot both be set")
        }
        "HorizontalPodAutoscaler" => {
            let [least, most] = ["minReplicas", "maxReplicas"].map(|key| spec.value[key].as_i64());
            let is_ordered = least.zip(most).is_none_or(|(least, most)| least <= most);
            (spec.get("maxReplicas")).require(is_ordered, "is less than minReplicas")
        }
        "NodePool" | "AKSNodeClass" | "NodeOverlay" | "Commitment" | "CapacityBuffer" => {
            schema::check(kind, &spec)
        }
        _ => Ok(()),
    }
}

fn dns_label(name: &Field) -> Checked {
    let text = name.text();
    name.require(!text.is_empty(), "is missing")?;
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    name.require(
        text.len() <= 63 && text.chars().all(is_plain) && text.trim_matches('-') == text,
        format!("{text:?} may have only lower-case letters, digits and inner -, 63 at most"),
    )
}

fn label_map(map: &Field) -> Checked {
    map.entries().try_for_each(|(key, value)| {
        value.require(labels::is_valid_key(key), "is not a valid label key")?;
        let why = format!("{} is not a valid label value", value.value);
        // The YAML parser gives a commit such as 123e4567 as `.inf`.
        let text = value.text();
        value.require(labels::is_valid_value(text) || text == ".inf", why)
    })
}

fn selector(spec: &Field) -> Checked {
    let (field, own) = (spec.get("selector"), spec.get("template/metadata/labels"));
    expressions(&field)?;
    let given = Deserialize::deserialize(field.value).unwrap_or_default();
    let selector = Requirements::from_selector(Some(&given));
    field.require(selector.iter().next().is_some(), "is missing")?;
    let labels = Labels::deserialize(own.value).unwrap_or_default();
    own.require(selector.matches(&labels), "do not match spec.selector")
}

fn template(spec: &Field, policies: &[&str], otherwise: &str) -> Checked {
    label_map(&spec.get("template/metadata/labels"))?;
    let claims = spec.get("volumeClaimTemplates");
    let claims = claims.items().map(|it| it.get("metadata/name").text());
    pod(&spec.get("template/spec"), claims.collect())?;
    let policy = spec.get("template/spec/restartPolicy");
    policy.require(policies.contains(&policy.text()), otherwise)
}

/// `claims` are the volumes that its controller adds.
fn pod(spec: &Field, claims: HashSet<&str>) -> Checked {
    let unique = |name: Field, seen: &mut HashSet<String>| {
        dns_label(&name)?;
        name.require(seen.insert(name.text().into()), "is used twice")
    };
    let (mut volumes, mut names) = (HashSet::new(), HashSet::new());
    (spec.get("volumes").items()).try_for_each(|it| unique(it.get("name"), &mut volumes))?;
    let (main, init) = (spec.get("containers"), spec.get("initContainers"));
    main.require(main.items().next().is_some(), "is missing")?;
    for container in main.items().chain(init.items()) {
        unique(container.get("name"), &mut names)?;
        resources(&container.get("resources"))?;
        let image = container.get("image");
        image.require(!image.text().is_empty(), "is missing")?;
        for name in container.get("volumeMounts").items() {
            let name = name.get("name");
            let exists = volumes.contains(name.text()) || claims.contains(name.text());
            name.require(exists, format!("there is no volume {}", name.value))?;
        }
        for port in container.get("ports").items() {
            in_range(&port.get("containerPort"), 1, 65535)?;
        }
    }
    resources(&spec.get("resources"))?;
    label_map(&spec.get("nodeSelector"))?;
    for it in spec.get("tolerations").items() {
        match it.get("operator").text() {
            "Exists" => it.require(it.get("value").text().is_empty(), "Exists takes no value"),
            _ => it.require(!it.get("key").text().is_empty(), "needs a key, or Exists"),
        }?;
    }
    let mut spreads = HashSet::new();
    for it in spec.get("topologySpreadConstraints").items() {
        in_range(&it.get("maxSkew"), 1, i32::MAX.into())?;
        let (key, when) = (it.get("topologyKey"), it.get("whenUnsatisfiable"));
        key.require(!key.text().is_empty(), "is missing")?;
        when.require(!when.text().is_empty(), "is missing")?;
        key.require(spreads.insert((key.text(), when.text())), "is used twice")?;
        let domains = it.get("minDomains");
        let is_allowed = !domains.is_set() || when.text() == "DoNotSchedule";
        domains.require(is_allowed, "needs whenUnsatisfiable: DoNotSchedule")?;
        expressions(&it.get("labelSelector"))?;
    }
    affinity(&spec.get("affinity"))
}

fn in_range(number: &Field, least: i64, most: i64) -> Checked {
    number.require(
        (number.value.as_i64()).is_some_and(|it| (least..=most).contains(&it)),
        format!("must be from {least} to {most}"),
    )
}

fn resources(resources: &Field) -> Checked {
    let (requests, limits) = (resources.get("requests"), resources.get("limits"));
    for (name, amount) in requests.entries().chain(limits.entries()) {
        let is_extended = name.contains('/') && !name.contains("kubernetes.io/");
        let is_exact = is_extended || name.starts_with("hugepages-");
        let is_known = name.contains('/') || ["cpu", "memory", "ephemeral-storage"].contains(&name);
        let hint = "is not a resource; an extended one has a domain, as nvidia.com/gpu does";
        amount.require(is_known || is_exact, hint)?;
        let (asked, limit) = (milli(amount.text()), limits.value[name].as_str());
        amount.require(!is_extended || asked % 1000 == 0, "must be a whole number")?;
        let is_equal = limit.map(milli) == Some(asked);
        amount.require(!is_exact || is_equal, "needs a limit of the same amount")?;
        if let Some(limit) = limit {
            let why = format!("{} is more than the limit of {limit}", amount.text());
            amount.require(asked <= milli(limit), why)?;
        }
    }
    Ok(())
}

fn milli(text: &str) -> i128 {
    let whole = || quantity::parse(text).map_or(0, |it| i128::from(it) * 1000);
    quantity::parse_milli(text).map_or_else(|_| whole(), i128::from)
}

fn affinity(affinity: &Field) -> Checked {
    for (kind, rules) in affinity.entries() {
        let required = rules.get("requiredDuringSchedulingIgnoredDuringExecution");
        let preferred = rules.get("preferredDuringSchedulingIgnoredDuringExecution");
        (preferred.items()).try_for_each(|it| in_range(&it.get("weight"), 1, 100))?;
        if kind == "nodeAffinity" {
            let terms = required.get("nodeSelectorTerms");
            let has_terms = !required.is_set() || terms.items().next().is_some();
            terms.require(has_terms, "is missing")?;
            let preferred = preferred.items().map(|it| it.get("preference"));
            (terms.items().chain(preferred)).try_for_each(|it| expressions(&it))?;
            continue;
        }
        let preferred = preferred.items().map(|it| it.get("podAffinityTerm"));
        for term in required.items().chain(preferred) {
            let key = term.get("topologyKey");
            key.require(!key.text().is_empty(), "is missing")?;
            expressions(&term.get("labelSelector"))?;
        }
    }
    Ok(())
}

fn expressions(selector: &Field) -> Checked {
    label_map(&selector.get("matchLabels"))?;
    selector.get("matchExpressions").items().try_for_each(|it| {
        let (key, values) = (it.get("key"), it.get("values"));
        key.require(labels::is_valid_key(key.text()), "is not a valid label key")?;
        let count = values.items().count();
        match it.get("operator").text() {
            "In" | "NotIn" => values.require(count > 0, "In and NotIn need a value"),
            "Gt" | "Lt" => values.require(count == 1, "Gt and Lt need exactly one value"),
            "" => it.get("operator").require(false, "is missing"),
            _ => values.require(count == 0, "Exists and DoesNotExist take no value"),
        }
    })
}

/// Why a LimitRange would refuse the pod, which has been given its default requests.
pub fn outside_range(range: &core::LimitRange, pod: &core::PodSpec) -> Option<String> {
    let items = range.spec.iter().flat_map(|spec| &spec.limits);
    let containers = (pod.containers.iter()).chain(pod.init_containers.iter().flatten());
    let mut pairs = itertools::iproduct!(items.filter(|it| it.type_ == "Container"), containers);
    pairs.find_map(|(item, container)| {
        let own = container.resources.as_ref()?;
        let names = [&item.min, &item.max, &item.default];
        let mut names = names.into_iter().flatten().flat_map(|it| it.keys());
        names.find_map(|name| {
            let of =
                |all: &Option<crate::api::Quantities>| Some(all.as_ref()?.get(name)?.0.clone());
            let limit = of(&own.limits).or(of(&item.default)).or(of(&item.max));
            let request = of(&own.requests).or(of(&own.limits));
            let ladder = [
                ("the minimum", of(&item.min)),
                ("its request", request),
                ("its limit", limit),
                ("the maximum", of(&item.max)),
            ];
            let rungs = ladder.iter().filter_map(|(it, n)| Some((it, n.as_ref()?)));
            let mut steps = itertools::Itertools::tuple_windows(rungs);
            let ((low, a), (high, b)) = steps.find(|((_, a), (_, b))| milli(a) > milli(b))?;
            let container = &container.name;
            Some(format!(
                "{name} of container {container}: {low}, {a}, is more than {high}, {b}"
            ))
        })
    })
}
