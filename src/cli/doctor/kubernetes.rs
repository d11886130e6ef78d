//! `windlass doctor`'s checks of Kubernetes.

use futures::future::try_join_all;
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, ListParams, PostParams};
use kube::{Client, Resource, ResourceExt};

use super::check::{CheckResult, Checks, Problem};
use super::writes;
use crate::agentpool::autoscaler;
use crate::api::{AksNodeClass, NodeClaim, NodePool};
use crate::cli::view::connect;
use crate::controllers::stored_state::CONFIG_MAP;
use crate::controllers::{self, retry};
use crate::daemon::Settings;
use crate::model::pause;

const UPGRADE: &str = "Install or upgrade the chart, which holds the CRDs and the role.";

/// Group, resources and verbs that machines need throughout the cluster.
const NEEDS: [(&str, &str, &str); 19] = [
    (
        "",
        "limitranges podtemplates replicationcontrollers services",
        "watch",
    ),
    ("node.k8s.io", "runtimeclasses", "watch"),
    ("karpenter.sh", "nodeoverlays", "watch"),
    ("karpenter.sh", "nodeoverlays/status", "patch"),
    ("windlass.dev", "commitments", "watch"),
    ("windlass.dev", "commitments/status", "patch"),
    ("autoscaling.x-k8s.io", "capacitybuffers", "watch"),
    ("autoscaling.x-k8s.io", "capacitybuffers/status", "patch"),
    ("", "pods", "watch delete"),
    ("", "pods/eviction events", "create"),
    ("", "nodes", "watch patch delete"),
    (
        "",
        "namespaces persistentvolumeclaims persistentvolumes",
        "watch",
    ),
    (
        "apps",
        "daemonsets deployments replicasets statefulsets",
        "watch",
    ),
    ("policy", "poddisruptionbudgets", "watch"),
    (
        "storage.k8s.io",
        "csinodes storageclasses volumeattachments",
        "watch",
    ),
    ("karpenter.sh", "nodeclaims", "watch create patch delete"),
    ("karpenter.sh", "nodepools", "watch"),
    (
        "karpenter.sh",
        "nodeclaims/status nodepools/status",
        "patch",
    ),
    (
        "karpenter.azure.com",
        "aksnodeclasses aksnodeclasses/status",
        "patch",
    ),
];

const AGENT_POOLS_NEED: [(&str, &str, &str); 2] = [
    ("windlass.dev", "agentpools", "watch patch"),
    ("windlass.dev", "agentpools/status", "patch"),
];
const AUTOSCALER_NEEDS: [(&str, &str, &str); 1] = [("", "nodes", "watch")];

/// The Lease that shows who leads.
fn lease_name(settings: &Settings) -> &str {
    match &settings.agent_pools {
        _ if settings.enable_machines => &settings.lease.leader_election_name,
        pools if pools.serves_autoscaler() => &pools.autoscaler_lease_name,
        pools => &pools.agent_pools_lease_name,
    }
}

pub(super) async fn check(settings: &Settings) -> Checks {
    let mut checks = Checks::default();
    if let Some(client) = checks.run("kubernetes", reach()).await {
        if settings.enable_machines
            && checks.run("crds", crds(&client)).await.is_some()
            && !settings.dry_run
        {
            checks.run("admission", writes::check(&client)).await;
        }
        checks
            .run("kubernetes-permissions", permissions(&client, settings))
            .await;
        checks.run("leader", leader(&client, settings)).await;
        if settings.enable_machines && !settings.dry_run {
            checks.run("karpenter", karpenter(&client)).await;
        }
    }
    checks
}

fn unreachable(error: impl Into<anyhow::Error>) -> Problem {
    Problem::new(
        format!("{:#}", error.into()),
        "Check KUBECONFIG, its credentials and the network path.",
    )
}

async fn reach() -> CheckResult<Client> {
    let client = connect().await.map_err(unreachable)?;
    let version = client.apiserver_version().await.map_err(unreachable)?;
    Ok((format!("the API server is {}", version.git_version), client))
}

async fn crds(client: &Client) -> CheckResult {
    fn kind<K: Resource<DynamicType = ()>>() -> (String, String) {
        (K::api_version(&()).into(), K::kind(&()).into())
    }
    let mut missing = Vec::new();
    for (version, kind) in [
        kind::<NodePool>(),
        kind::<NodeClaim>(),
        kind::<AksNodeClass>(),
    ] {
        let served = match client.list_api_group_resources(&version).await {
            Ok(list) => list.resources.iter().any(|resource| resource.kind == kind),
            Err(kube::Error::Api(status)) if status.code == 404 => false,
            Err(error) => return Err(unreachable(error)),
        };
        missing.extend((!served).then(|| format!("{kind} ({version})")));
    }
    if missing.is_empty() {
        let read = controllers::crds::read_all(client).await;
        let read = read.map_err(|error| Problem::new(format!("{error:#}"), UPGRADE))?;
        if read.missing() > 0 {
            let remedy = "Let it go, then install it again: docs/runbooks/WindlassClaimsLost.md.";
            return Err(Problem::new("a CRD is being deleted", remedy));
        }
        return Ok(("NodePool, NodeClaim and AKSNodeClass are served".into(), ()));
    }
    Err(Problem::new(
        format!("not served: {}", missing.join(", ")),
        UPGRADE,
    ))
}

/// Checks the permissions of whoever runs the command, which are the daemon's only in the daemon's
/// pod. An access review stores nothing.
async fn permissions(client: &Client, settings: &Settings) -> CheckResult {
    let pools = &settings.agent_pools;
    let agent_pools = pools
        .enable_agent_pools
        .unwrap_or(!settings.enable_machines);
    let needs = [
        (settings.enable_machines, &NEEDS[..]),
        (agent_pools, &AGENT_POOLS_NEED),
        (pools.serves_autoscaler(), &AUTOSCALER_NEEDS),
    ];
    let needs = needs
        .into_iter()
        .filter(|(enabled, _)| *enabled)
        .flat_map(|(_, needs)| needs);
    let everywhere = needs.flat_map(|&(group, resources, verbs)| {
        let pairs = resources.split(' ').cartesian_product(verbs.split(' '));
        pairs.map(move |(resource, verb)| (group, resource, verb, None))
    });
    let lease = (
        settings.lease.leader_election_namespace.as_str(),
        lease_name(settings),
    );
    let maps = [
        (settings.enable_machines, "patch", CONFIG_MAP),
        (settings.enable_machines, "watch", pause::CONFIG_MAP),
        (settings.enable_machines, "watch", retry::CONFIG_MAP),
        (pools.serves_autoscaler(), "patch", autoscaler::CONFIG_MAP),
    ];
    let maps = maps.into_iter().filter(|(enabled, ..)| *enabled);
    let maps = maps.map(|(_, verb, name)| {
        (
            "",
            "configmaps",
            verb,
            Some((settings.controllers.system_namespace.as_str(), name)),
        )
    });
    let named = [("coordination.k8s.io", "leases", "update", Some(lease))];
    let api = &Api::<SelfSubjectAccessReview>::all(client.clone());
    let reviews =
        everywhere
            .chain(named)
            .chain(maps)
            .map(|(group, path, verb, object)| async move {
                let mut parts = path.split('/').map(str::to_owned);
                let mut review = SelfSubjectAccessReview::default();
                review.spec.resource_attributes = Some(ResourceAttributes {
                    group: Some(group.into()),
                    resource: parts.next(),
                    subresource: parts.next(),
                    verb: Some(verb.into()),
                    namespace: object.map(|(namespace, _)| namespace.into()),
                    name: object.map(|(_, name)| name.into()),
                    ..ResourceAttributes::default()
                });
                let answer = api
                    .create(&PostParams::default(), &review)
                    .await
                    .map_err(unreachable)?;
                Ok::<_, Problem>(
                    (!answer.status.is_some_and(|status| status.allowed))
                        .then(|| format!("{verb} {path}")),
                )
            });
    let denied = try_join_all(reviews)
        .await?
        .into_iter()
        .flatten()
        .join(", ");
    if denied.is_empty() {
        return Ok(("this identity may do what the daemon does".into(), ()));
    }
    let remedy = format!("{UPGRADE} Outside the daemon's pod, this is about your own identity.");
    Err(Problem::new(
        format!("this identity may not {denied}"),
        remedy,
    ))
}

async fn leader(client: &Client, settings: &Settings) -> CheckResult {
    let (namespace, name) = (
        &settings.lease.leader_election_namespace,
        lease_name(settings),
    );
    if settings.lease.disable_leader_election {
        return Ok((
            "election is off, so run one replica and no other provisioner".into(),
            (),
        ));
    }
    let lease = Api::<Lease>::namespaced(client.clone(), namespace)
        .get_opt(name)
        .await;
    let spec = lease
        .map_err(|error| Problem::new(error, UPGRADE))?
        .and_then(|lease| lease.spec)
        .unwrap_or_default();
    let term = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or_default().into());
    let current = spec
        .renew_time
        .is_some_and(|renewed| Timestamp::now().duration_since(renewed.0) <= term);
    match spec
        .holder_identity
        .filter(|holder| current && !holder.is_empty())
    {
        // A holder's identity starts with its pod's name.
        Some(holder) if holder.contains("karpenter") && !holder.contains("windlass") => {
            Err(Problem::new(
                format!(
                    "Karpenter ({holder}) holds the Lease {namespace}/{name}, so windlass stands by"
                ),
                "To hand over, scale Karpenter's Deployment to 0.",
            ))
        }
        Some(holder) => Ok((format!("{holder} leads"), ())),
        None => Err(Problem::new(
            format!("no one holds the Lease {namespace}/{name}"),
            "If windlass is installed, see docs/runbooks/WindlassNoLeader.md.",
        )
        .into_warning()),
    }
}

/// Looks for a Karpenter pod with leader election off, as the values template of Karpenter's Azure
/// provider sets it. The shared Lease does not keep such a pod from acting.
async fn karpenter(client: &Client) -> CheckResult {
    let its = ListParams::default()
        .labels("app.kubernetes.io/name=karpenter")
        .fields("status.phase!=Succeeded,status.phase!=Failed");
    let pods = Api::<Pod>::all(client.clone()).list(&its).await;
    let pods = pods.map_err(|error| Problem::new(error, UPGRADE).into_warning())?;
    let unelected = pods.iter().find(|pod| {
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        let mut env = containers.flat_map(|container| container.env.iter().flatten());
        env.any(|it| it.name == "DISABLE_LEADER_ELECTION" && it.value.as_deref() == Some("true"))
    });
    match unelected {
        None => Ok(("no Karpenter pod has leader election off".into(), ())),
        Some(pod) => Err(Problem::new(
            format!(
                "Karpenter ({}) has leader election off, so it would act beside windlass",
                pod.name_any()
            ),
            "Scale Karpenter's Deployment to 0: docs/migrate.md.",
        )),
    }
}
