//! Makes the pods that the manifests stand for, with their volume claims.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;

use super::release::{Release, is_named_after, sort_for_deletion};
use super::workloads::MAX_PODS;
use super::{Manifest, refusals};
use crate::model::{Admission, Owner, Pod, PodPhase, Snapshot, VolumeClaim};

/// The most volume claims that the pods of workloads may mount between them.
const MAX_MOUNTS: usize = 1_000_000;

/// The claims that come into being with a pod: one for each of its ephemeral volumes.
fn ephemeral_claims(spec: Option<&core::PodSpec>, pod: &Pod) -> Vec<VolumeClaim> {
    let volumes = spec
        .into_iter()
        .flat_map(|spec| spec.volumes.iter().flatten());
    let claim = |volume: &core::Volume| {
        let class = volume
            .ephemeral
            .as_ref()?
            .volume_claim_template
            .as_ref()?
            .spec
            .storage_class_name
            .clone();
        Some(new_claim(
            pod,
            format!("{}-{}", pod.name, volume.name),
            class,
        ))
    };
    volumes.filter_map(claim).collect()
}

fn new_claim(pod: &Pod, name: String, class: Option<String>) -> VolumeClaim {
    VolumeClaim {
        namespace: pod.namespace().to_owned(),
        name,
        class,
        ..VolumeClaim::default()
    }
}

/// Adds the pods given and those that workloads lack. A pod stays on its node if that is known;
/// any other waits for one. Surplus pods are removed, and those to be replaced are only listed.
pub fn make_pods(
    objects: &BTreeMap<(String, String, String), Manifest>,
    admission: &Admission,
    cluster: &mut Snapshot,
    claims: &mut Vec<VolumeClaim>,
    now: Timestamp,
) -> Result<Vec<Release>, String> {
    let ranges = objects.iter().filter_map(|(key, object)| match object {
        Manifest::LimitRange(range) => Some((&key.1, (&key.2, range))),
        _ => None,
    });
    let ranges = itertools::Itertools::into_group_map(ranges);
    let check_ranges = |(kind, namespace, name): &super::Key, pod: &core::Pod| {
        let mut ranges = ranges.get(namespace).into_iter().flatten();
        let refusal = ranges.find_map(|(range, limits)| {
            let why = refusals::outside_range(limits, pod.spec.as_ref()?)?;
            Some(format!(
                "{kind} {namespace}/{name}: LimitRange {range} would refuse the pod: {why}"
            ))
        });
        refusal.map_or(Ok(()), Err)
    };
    let nodes: HashSet<_> = cluster.nodes.iter().map(|node| &node.name).collect();
    let mut names: HashSet<_> = cluster.pods.iter().map(|pod| pod.key()).collect();
    for (key @ (_, namespace, name), object) in objects {
        if let Manifest::Pod(given) = object
            && names.insert(format!("{namespace}/{name}"))
        {
            let mut given = (**given).clone();
            given.metadata.name = Some(name.clone());
            admission.admit(namespace, given.spec.get_or_insert_default());
            let mut pod = Pod::from_api(&given);
            if pod.created.is_none() {
                check_ranges(key, &given)?;
            }
            if pod.phase != PodPhase::Finished
                && pod
                    .node_name
                    .as_ref()
                    .is_none_or(|node| !nodes.contains(node))
            {
                (pod.node_name, pod.nominated_node, pod.unschedulable_since) =
                    (None, None, Some(now));
            }
            claims.extend(ephemeral_claims(given.spec.as_ref(), &pod));
            cluster.pods.push(Arc::new(pod));
        }
    }
    let mut managed: HashMap<String, HashMap<_, Vec<_>>> = HashMap::new();
    for pod in cluster.pods.iter().filter(|pod| {
        pod.is_active()
            && matches!(
                pod.shape.owner,
                Owner::Other | Owner::StatefulSet | Owner::Job
            )
    }) {
        let alike = managed.entry(pod.namespace().to_owned()).or_default();
        (alike.entry(Arc::clone(&pod.labels)).or_default()).push(Arc::clone(pod));
    }
    let minimums: HashMap<_, _> = objects
        .iter()
        .filter_map(|((_, namespace, _), object)| match object {
            Manifest::Autoscaler {
                target_kind,
                target_name,
                min_replicas,
            } => Some(((target_kind, namespace, target_name), *min_replicas)),
            _ => None,
        })
        .collect();
    let (mut mounts, mut releases) = (0, Vec::new());
    for (key @ (kind, namespace, name), object) in objects {
        let Manifest::Workload(workload) = object else {
            continue;
        };
        if workload.deployment.as_ref().is_some_and(|name| {
            objects.contains_key(&("Deployment".to_owned(), namespace.clone(), name.clone()))
        }) {
            continue;
        }
        let (source, selector) = workload.template_pod(&workload.template, key, admission);
        let mut existing: Vec<_> = (managed.get(namespace).into_iter().flatten())
            .filter(|(labels, _)| selector.matches(labels))
            .flat_map(|(_, pods)| pods)
            .filter(|pod| is_named_after(kind, name, pod))
            .cloned()
            .collect();
        sort_for_deletion(&mut existing);
        // An autoscaler leaves a workload that is scaled to zero alone.
        let minimum = minimums
            .get(&(kind, namespace, name))
            .filter(|_| workload.replicas > 0);
        let wanted = workload.replicas.max(minimum.copied().unwrap_or(0));
        let lacking = wanted.saturating_sub(existing.len());
        if cluster.pods.len().saturating_add(lacking) > MAX_PODS {
            return Err(format!(
                "with {kind} {namespace}/{name} the manifests stand for more than {MAX_PODS} pods"
            ));
        }
        let mut template = Pod {
            unschedulable_since: Some(now),
            node_name: None,
            ..Pod::from_api(&source)
        };
        let mut release = Release {
            workload: format!("{kind} {namespace}/{name}"),
            added: lacking,
            pace: workload.pace,
            has_new_shape: true,
            ..Release::default()
        };
        if let Some((previous, has_new_template)) = &workload.previous {
            let previous = Pod::from_api(&workload.template_pod(previous, key, admission).0);
            release.has_new_shape = previous.shape != template.shape;
            let beyond = (existing.iter()).map(|it| &it.shape.requests - &previous.shape.requests);
            let beyond = beyond.reduce(|least, it| least.each_min(&it));
            release.injected = beyond.unwrap_or_default().non_negative();
            Arc::make_mut(&mut template.shape).requests += &release.injected;
            // An autoscaler would soon raise the replicas again.
            if minimum.is_none() {
                let surplus = existing.len().saturating_sub(wanted);
                release.surplus = existing.drain(..surplus).collect();
            }
            existing.retain(|_| *has_new_template);
        } else {
            // Webhooks add to a pod, so only one that asks for less than the template is surely old.
            existing.retain(|pod| !template.shape.requests.fits(&pod.shape.requests));
        }
        release.pace.kept = release.pace.kept.min(existing.len());
        existing.truncate(existing.len() - release.pace.kept);
        if lacking + existing.len() > 0 {
            check_ranges(key, &source)?;
        }
        let volumes = source
            .spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten());
        let shared: Vec<_> = volumes
            .filter_map(|volume| Some(volume.persistent_volume_claim.as_ref()?.claim_name.clone()))
            .collect();
        let each = template.volume_claims.len() + workload.claims.len();
        mounts += lacking * each;
        if mounts > MAX_MOUNTS {
            return Err(format!(
                "with {kind} {namespace}/{name} the pods mount more than {MAX_MOUNTS} volume claims"
            ));
        }
        let mut make = |index: &str| {
            let mut pod = Pod {
                name: format!("{name}-{index}"),
                uid: format!("{namespace}/{name}-{index}"),
                ..template.clone()
            };
            let mut own = ephemeral_claims(source.spec.as_ref(), &pod);
            own.extend(workload.claims.iter().map(|claim| {
                let claim = VolumeClaim::from_api(claim);
                new_claim(&pod, format!("{}-{}", claim.name, pod.name), claim.class)
            }));
            pod.volume_claims = shared
                .iter()
                .chain(own.iter().map(|claim| &claim.name))
                .cloned()
                .collect();
            if kind == "StatefulSet" {
                let identity = [
                    ("statefulset.kubernetes.io/pod-name", pod.name.clone()),
                    ("apps.kubernetes.io/pod-index", index.to_string()),
                ];
                Arc::make_mut(&mut pod.labels)
                    .extend(identity.map(|(key, value)| (key.to_owned(), value)));
            }
            claims.extend(own);
            Arc::new(pod)
        };
        let mut unused = (0_usize..)
            .filter(|index| names.insert(format!("{namespace}/{name}-{index}")))
            .map(|index| index.to_string());
        (cluster.pods).extend(unused.by_ref().take(lacking).map(|index| make(&index)));
        for old in existing {
            let ordinal = (old.name.rsplit('-').next()).filter(|_| kind == "StatefulSet");
            let index = ordinal.map(str::to_owned).or_else(|| unused.next());
            let new = make(&index.unwrap_or_default());
            release.replaced.push((old, new));
        }
        releases.push(release);
    }
    let surplus = releases.iter().flat_map(|it| &it.surplus);
    let surplus: HashSet<_> = surplus.map(|pod| &pod.uid).collect();
    cluster.pods.retain(|pod| !surplus.contains(&pod.uid));
    Ok(releases)
}
