//! What the service says of a node that does not exist yet, and of its price.

use anyhow::{Context, Result, ensure};
use windlass::harness::autoscaler::*;
use windlass_sim::{Object, Testbed, wait};

use super::client::{Client, await_nodes, node, of, resize};
use super::{D2, vms};

/// Grows a group from zero, and holds its template against the node that comes.
pub async fn template_is_true(bed: &Testbed, client: &mut Client) -> Result<()> {
    let template = client
        .node_group_template_node_info(of("gpu"))
        .await?
        .into_inner();
    ensure!(
        template.node == template.node_bytes,
        "old and new releases read different fields"
    );
    let Some(Node {
        metadata: Some(metadata),
        spec: Some(spec),
        status: Some(status),
    }) = template.node
    else {
        anyhow::bail!("a part is missing")
    };
    client.node_group_increase_size(resize("gpu", 1)).await?;
    let real = wait::until("a node with GPUs", async || {
        let real = await_nodes(bed, client, "gpu", 1).await?.remove(0);
        ensure!(real["status"]["allocatable"]["nvidia.com/gpu"] == "1");
        Ok(real)
    })
    .await?;
    for (key, value) in metadata
        .labels
        .iter()
        .filter(|(key, _)| *key != "kubernetes.io/hostname")
    {
        ensure!(
            real["metadata"]["labels"][key] == **value,
            "{key} is {value}, and on the node {}",
            real["metadata"]["labels"][key]
        );
    }
    let label = client.gpu_label(Nothing {}).await?.into_inner().label;
    ensure!(
        client
            .get_available_gpu_types(Nothing {})
            .await?
            .into_inner()
            .types
            .contains_key(&metadata.labels[&label])
    );
    ensure!(
        metadata.labels["team"] == "ml"
            && metadata.labels["kubernetes.azure.com/scalesetpriority"] == "spot"
    );
    ensure!(
        spec.taints.len() == 2
            && spec.taints.iter().all(|taint| real
                .items("/spec/taints")
                .iter()
                .any(|held| held["key"] == *taint.key))
    );
    for name in ["cpu", "pods", "nvidia.com/gpu"] {
        ensure!(
            real["status"]["allocatable"][name] == *status.allocatable[name].text,
            "{name}: {status:?}"
        );
    }
    let mebibytes = |text: &str, unit, per: f64| {
        anyhow::Ok(
            text.strip_suffix(unit)
                .context("another unit")?
                .parse::<f64>()?
                / per,
        )
    };
    let spare = mebibytes(real.text("/status/allocatable/memory"), "Ki", 1024.0)?
        - mebibytes(&status.allocatable["memory"].text, "Mi", 1.0)?;
    ensure!(
        (0.0..2.0).contains(&spare),
        "the node has {spare} MiB more than its template"
    );

    let hours = |hours: i64| {
        Some(Time {
            seconds: hours * 3600,
            nanos: 0,
        })
    };
    let labelled = Some(NodeRef {
        labels: metadata.labels,
        ..NodeRef::default()
    });
    let old = NodeOverTime {
        node: labelled,
        old_start: hours(1),
        old_end: hours(3),
        ..NodeOverTime::default()
    };
    let new = NodeOverTime {
        node: Some(node(real.text("/spec/providerID"))),
        start: hours(1),
        end: hours(3),
        ..NodeOverTime::default()
    };
    let hourly = vms(bed, "gpu")[0].price_per_hour.context("no price")?;
    for request in [old, new] {
        ensure!(
            (client.pricing_node_price(request).await?.into_inner().price - 2.0 * hourly).abs()
                < 1e-9
        );
    }
    let requests = [
        ("cpu".to_owned(), Quantity { text: "2".into() }),
        ("memory".to_owned(), Quantity { text: "8Gi".into() }),
    ]
    .into();
    let pod = Some(Pod {
        spec: Some(PodSpec {
            containers: vec![Container {
                resources: Some(Requirements { requests }),
            }],
        }),
    });
    let price = client
        .pricing_pod_price(PodOverTime {
            pod,
            start: hours(0),
            end: hours(1),
            ..PodOverTime::default()
        })
        .await?;
    ensure!(
        (price.into_inner().price - 0.096).abs() < 1e-9,
        "a pod the size of a {D2} costs about as much"
    );
    Ok(())
}
