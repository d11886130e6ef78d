//! The gRPC service, called as cluster-autoscaler calls it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tonic::Code;
use windlass::harness::autoscaler::*;
use windlass_sim::azure::{Fault, FaultKind, Operation};
use windlass_sim::prometheus::Prometheus;
use windlass_sim::{Object, Scenario, Testbed, tools, wait};

use super::client::*;
use super::template::template_is_true;
use super::{D2, D4, Endpoint, agent_pool, command, mixed, vms};
use crate::{WINDLASS, observability::boards, runbooks::runbook};

const SMALL: &str = "mix/Standard_D2s_v5";
const GPU: &str = "Standard_NC4as_T4_v3";

async fn a_stock_out_is_reported_and_cleared(bed: &Testbed, client: &mut Client) -> Result<()> {
    bed.azure
        .add_fault(Fault::new(FaultKind::Stockout).size(D2));
    let before = target(client, SMALL).await?;
    client.node_group_increase_size(resize(SMALL, 2)).await?;
    let failed = wait::until("two failed creations", async || {
        let instances = client
            .node_group_nodes(of(SMALL))
            .await?
            .into_inner()
            .instances;
        let out_of_stock = |status: &InstanceStatus| {
            status.state() == InstanceState::Creating
                && status
                    .error
                    .as_ref()
                    .is_some_and(|error| error.class == 1 && error.code == "AllocationFailed")
        };
        let failed: Vec<_> = instances
            .iter()
            .filter(|it| it.status.as_ref().is_some_and(out_of_stock))
            .map(|it| node(&it.id))
            .collect();
        ensure!(failed.len() == 2, "{instances:?}");
        Ok(failed)
    })
    .await?;
    ensure!(group_of(client, &failed[0].provider_id).await? == SMALL);
    for (mebibytes, refusal) in [(5, None), (17, Some(Code::OutOfRange))] {
        let node = Some(NodeRef {
            name: "x".repeat(mebibytes << 20),
            ..failed[0].clone()
        });
        let answer = client.node_group_for_node(OfNode { node }).await;
        ensure!(
            answer.as_ref().err().map(tonic::Status::code) == refusal,
            "{answer:?}"
        );
    }
    client
        .node_group_delete_nodes(Removal {
            id: SMALL.into(),
            nodes: failed,
        })
        .await?;
    ensure!(target(client, SMALL).await? == before);
    bed.azure.clear_faults();
    await_nodes(bed, client, SMALL, before as usize)
        .await
        .map(drop)
}

#[tokio::test]
async fn the_service_scales_groups_over_mutual_tls() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    bed.azure.seed_pool("mix", mixed(&[(D2, 2), (D4, 1)]))?;
    let gpu = json!({
        "sku": GPU, "replicas": 0, "clusterAutoscaler": {"minSize": 0, "maxSize": 2}, "scaleSetPriority": "Spot", "maxPods": 40,
        "availabilityZones": ["2"], "nodeLabels": {"team": "ml"}, "taints": [{"key": "gpu", "effect": "NoSchedule"}],
    });
    bed.apply([agent_pool("gpu", gpu)]).await?;
    let endpoint = Endpoint::new()?;
    let daemon = endpoint
        .served_by(&bed, &format!("autoscaler.nodes={{1:9:{SMALL},0:3:gone}}"))
        .elected()
        .start()
        .await?;
    let (targets, rules) = (
        [daemon.metrics_address()],
        tools::repository().join("alerts/prometheus.yaml"),
    );
    let prometheus = Prometheus::start(
        endpoint.dir.path(),
        &targets,
        &rules,
        Duration::from_secs(1),
    )
    .await?;
    let mut client = connect(&endpoint, Some(&endpoint))?;
    await_groups(&mut client, &["gpu", SMALL]).await?;
    for stranger in [None, Some(&Endpoint::new()?)] {
        ensure!(
            connect(&endpoint, stranger)?
                .refresh(Nothing {})
                .await
                .is_err(),
            "a client without our certificate was served"
        );
    }

    // Field case 5, and every kind of node that is not ours.
    let nodes = await_nodes(&bed, &mut client, SMALL, 2).await?;
    let id = nodes[0].text("/spec/providerID");
    ensure!(
        group_of(&mut client, id).await? == SMALL
            && group_of(&mut client, &id.to_uppercase()).await? == SMALL
    );
    let sibling = vms(&bed, "mix")
        .into_iter()
        .find(|vm| vm.size == D4)
        .context("no sibling")?
        .provider_id;
    for foreign in [
        "",
        "azure://",
        "aws:///eu/i-1",
        "\u{0}/../é",
        "windlass://placeholder/mix",
        &sibling,
        &vms(&bed, "nodepool1")[0].provider_id,
    ] {
        ensure!(
            group_of(&mut client, foreign).await?.is_empty(),
            "{foreign}"
        );
    }
    // Field case 2: a reply with no options leaves the caller's as they are.
    ensure!(
        prost::Message::encoded_len(client.node_group_get_options(of(SMALL)).await?.get_ref()) == 0
    );
    let everything = nodes
        .iter()
        .map(|it| node(it.text("/spec/providerID")))
        .collect();
    for (refused, code) in [
        (
            client.node_group_increase_size(resize("nowhere", 1)).await,
            Code::NotFound,
        ),
        (
            client.node_group_increase_size(resize(SMALL, -1)).await,
            Code::InvalidArgument,
        ),
        (
            client.node_group_increase_size(resize(SMALL, 8)).await,
            Code::FailedPrecondition,
        ),
        (
            client
                .node_group_decrease_target_size(resize(SMALL, -1))
                .await,
            Code::FailedPrecondition,
        ),
        (
            client
                .node_group_delete_nodes(Removal {
                    id: SMALL.into(),
                    nodes: everything,
                })
                .await,
            Code::FailedPrecondition,
        ),
    ] {
        ensure!(
            refused.as_ref().is_err_and(|status| status.code() == code),
            "{refused:?}"
        );
    }

    template_is_true(&bed, &mut client).await?;
    a_stock_out_is_reported_and_cleared(&bed, &mut client).await?;
    client
        .node_group_delete_nodes(Removal {
            id: SMALL.into(),
            nodes: vec![node(id)],
        })
        .await?;
    ensure!(await_nodes(&bed, &mut client, SMALL, 1).await?[0]["spec"] == nodes[1]["spec"]);

    // Field case 4: the missing pool held nothing back, and its trouble shows.
    runbook("WindlassNodeGroupNotOffered")
        .about("gone")
        .shows(&bed, &["the pool does not exist"])
        .await?;
    let (status, explained) = (
        command(&bed, &["status"]).await?,
        command(&bed, &["explain", "nodegroup/gone"]).await?,
    );
    ensure!(
        [&status, &explained, &daemon.log()]
            .iter()
            .all(|text| text.contains("the pool does not exist")),
        "{status}{explained}"
    );
    wait::until("every panel to have data", async || {
        boards::check_pools(&prometheus).await
    })
    .await?;

    endpoint.issue()?;
    await_groups(&mut connect(&endpoint, Some(&endpoint))?, &["gpu", SMALL]).await?;
    connect(&endpoint, Some(&endpoint))?
        .cleanup(Nothing {})
        .await?;
    bed.audit().await
}

#[tokio::test]
async fn the_service_runs_alone_and_a_new_leader_keeps_its_promises() -> Result<()> {
    let bed = Testbed::with_crds(WINDLASS, Scenario::brisk(), "").await?;
    bed.azure
        .seed_pool("set", json!({"mode": "User", "vmSize": D2, "count": 2}))?;
    let (first, second) = (Endpoint::new()?, Endpoint::new()?);
    let replica = async |endpoint: &Endpoint| {
        let launch =
            endpoint.served_by(&bed, "agentPools.enabled=false,autoscaler.nodes={0:9:set}");
        let timers = [
            ("LEADER_ELECTION_LEASE_DURATION", "8s"),
            ("LEADER_ELECTION_RENEW_DEADLINE", "7s"),
            ("LEADER_ELECTION_RETRY_PERIOD", "500ms"),
        ];
        launch.elected().envs(timers).start().await
    };
    let leader = replica(&first).await?;
    let (mut client, mut successor) = (
        connect(&first, Some(&first))?,
        connect(&second, Some(&second))?,
    );
    await_groups(&mut client, &["set"]).await?;
    let _standby = replica(&second).await?;
    let doomed = await_nodes(&bed, &mut client, "set", 2).await?.remove(0);

    // Azure answers nothing, yet each call is answered, and each write shows in the next read.
    bed.azure.add_fault(Fault::new(FaultKind::Hang));
    // Meanwhile the last reading grows too old to build a write from.
    wait::throughout(Duration::from_secs(2), "the size", async || {
        ensure!(target(&mut client, "set").await? == 2);
        Ok(())
    })
    .await?;
    client.node_group_increase_size(resize("set", 4)).await?;
    client
        .node_group_decrease_target_size(resize("set", -1))
        .await?;
    client
        .node_group_delete_nodes(Removal {
            id: "set".into(),
            nodes: vec![node(doomed.text("/spec/providerID"))],
        })
        .await?;
    ensure!(target(&mut client, "set").await? == 4 && client.refresh(Nothing {}).await.is_ok());
    ensure!(
        successor.refresh(Nothing {}).await.is_err(),
        "a replica that stands by served"
    );
    leader.kill();
    bed.azure.clear_faults();
    ensure!(vms(&bed, "set").len() == 2);

    await_groups(&mut successor, &["set"]).await?;
    let nodes = await_nodes(&bed, &mut successor, "set", 4).await?;
    ensure!(
        nodes
            .iter()
            .all(|node| node["metadata"]["name"] != doomed["metadata"]["name"])
            && bed.calls(Operation::PutPool) == 1
    );
    let leases = bed.kube.list("leases").await?;
    let ours = leases
        .iter()
        .map(|lease| lease.text("/metadata/name"))
        .filter(|name| !name.starts_with("apiserver"));
    ensure!(ours.eq(["windlass-autoscaler"]));

    bed.azure
        .add_fault(Fault::new(FaultKind::Denied).operation(Operation::PutPool));
    successor.node_group_increase_size(resize("set", 1)).await?;
    runbook("WindlassNodeGroupStuck")
        .about("set")
        .shows(&bed, &["PermissionDenied", "have been waiting"])
        .await?;
    bed.audit().await
}

#[tokio::test]
async fn a_waiting_delete_is_called_off_when_its_node_loses_the_taint() -> Result<()> {
    let bed = Testbed::with_crds(WINDLASS, Scenario::brisk(), "").await?;
    bed.azure
        .seed_pool("set", json!({"mode": "User", "vmSize": D2, "count": 2}))?;
    let endpoint = Endpoint::new()?;
    let values = "agentPools.enabled=false,autoscaler.nodes={0:9:set}";
    let _daemon = endpoint.served_by(&bed, values).elected().start().await?;
    let mut client = connect(&endpoint, Some(&endpoint))?;
    await_groups(&mut client, &["set"]).await?;
    let nodes = await_nodes(&bed, &mut client, "set", 2).await?;
    let taint = async |node: &Value, taints| {
        let patch = json!({"spec": {"taints": taints}});
        bed.kube
            .patch("nodes", node.text("/metadata/name"), patch)
            .await
    };
    for node in &nodes {
        let condemned = json!({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"});
        taint(node, json!([condemned])).await?;
    }
    bed.azure
        .add_fault(Fault::new(FaultKind::Conflict).operation(Operation::DeleteMachines));
    let ids = nodes.iter().map(|it| node(it.text("/spec/providerID")));
    client
        .node_group_delete_nodes(Removal {
            id: "set".into(),
            nodes: ids.collect(),
        })
        .await?;
    ensure!(target(&mut client, "set").await? == 0);

    taint(&nodes[0], json!([])).await?;
    wait::until("the node to count again", async || {
        ensure!(target(&mut client, "set").await? == 1);
        Ok(())
    })
    .await?;
    // A call that was chosen before then must meet the fault too.
    let calls = bed.calls(Operation::DeleteMachines);
    wait::until("another attempt", async || {
        ensure!(bed.calls(Operation::DeleteMachines) > calls);
        Ok(())
    })
    .await?;
    bed.azure.clear_faults();
    let left = await_nodes(&bed, &mut client, "set", 1).await?;
    ensure!(left[0]["metadata"]["name"] == nodes[0]["metadata"]["name"]);
    bed.audit().await
}
