//! The gRPC calls that cluster-autoscaler makes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};
use windlass::harness::autoscaler::{cloud_provider_client::CloudProviderClient, *};
use windlass_sim::{Object, Testbed, wait};

use super::Endpoint;

pub type Client = CloudProviderClient<Channel>;

pub fn connect(endpoint: &Endpoint, identity_from: Option<&Endpoint>) -> Result<Client> {
    let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(std::fs::read(
        endpoint.file("ca.crt"),
    )?));
    if let Some(from) = identity_from {
        tls = tls.identity(Identity::from_pem(
            std::fs::read(from.file("client.crt"))?,
            std::fs::read(from.file("client.key"))?,
        ));
    }
    let channel =
        Channel::from_shared(format!("https://{}", endpoint.port.address()))?.tls_config(tls)?;
    Ok(Client::new(
        channel.timeout(Duration::from_secs(5)).connect_lazy(),
    ))
}

pub fn of(id: &str) -> OfGroup {
    OfGroup { id: id.into() }
}

pub fn resize(id: &str, delta: i32) -> Resize {
    Resize {
        id: id.into(),
        delta,
    }
}

pub fn node(provider_id: &str) -> NodeRef {
    NodeRef {
        provider_id: provider_id.into(),
        ..NodeRef::default()
    }
}

pub async fn await_groups(client: &mut Client, ids: &[&str]) -> Result<()> {
    wait::until("the groups", async || {
        client.refresh(Nothing {}).await?;
        let groups = client.node_groups(Nothing {}).await?.into_inner().groups;
        ensure!(
            groups
                .iter()
                .map(|group| group.id.as_str())
                .eq(ids.iter().copied()),
            "{groups:?}"
        );
        Ok(())
    })
    .await
}

pub async fn target(client: &mut Client, id: &str) -> Result<i32> {
    Ok(client
        .node_group_target_size(of(id))
        .await?
        .into_inner()
        .size)
}

pub async fn group_of(client: &mut Client, provider_id: &str) -> Result<String> {
    let found = client
        .node_group_for_node(OfNode {
            node: Some(node(provider_id)),
        })
        .await?;
    Ok(found
        .into_inner()
        .group
        .context("the reply must hold a group, if an empty one")?
        .id)
}

/// Waits for exactly `count` instances, all running and all Nodes, whose IDs match byte for byte.
pub async fn await_nodes(
    bed: &Testbed,
    client: &mut Client,
    id: &str,
    count: usize,
) -> Result<Vec<Value>> {
    wait::until(&format!("{count} nodes in {id}"), async || {
        let (instances, nodes) = (
            client
                .node_group_nodes(of(id))
                .await?
                .into_inner()
                .instances,
            bed.kube.list("nodes").await?,
        );
        let running = instances.iter().filter(|it| {
            it.status
                .as_ref()
                .is_some_and(|status| status.state() == InstanceState::Running)
        });
        let matched: Vec<_> = running
            .filter_map(|it| {
                nodes
                    .iter()
                    .find(|node| node.text("/spec/providerID") == it.id)
                    .cloned()
            })
            .collect();
        ensure!(
            matched.len() == count
                && instances.len() == count
                && target(client, id).await? == count as i32,
            "{instances:?}"
        );
        Ok(matched)
    })
    .await
}
