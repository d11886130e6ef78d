//! `windlass migrate values`: the chart's values for a cluster that Karpenter runs.

mod options;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use itertools::Itertools;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use kube::api::{Api, ListParams};
use kube::{Client, ResourceExt};

use self::values::{Given, Karpenter};
use super::output::Output;
use super::view::connect;
use crate::api::setting;

const LABEL: &str = "app.kubernetes.io/name=karpenter";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the chart's values for a dry run beside Karpenter, and what cannot carry over
    ///
    /// It reads Karpenter's Deployment, ServiceAccount and ConfigMaps, and never a Secret.
    Values(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// Karpenter's Deployment [default: the one labelled app.kubernetes.io/name=karpenter]
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced)]
    deployment: Option<(String, String)>,
    #[command(flatten)]
    given: Given,
    /// How long to wait for the cluster
    #[arg(long, default_value = "60s", value_parser = setting::period)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

fn namespaced(text: &str) -> Result<(String, String), String> {
    let (namespace, name) = text.split_once('/').ok_or("expected NAMESPACE/NAME")?;
    Ok((setting::namespace(namespace)?, setting::object_name(name)?))
}

pub async fn run(Command::Values(args): Command) -> Result<String> {
    let karpenter = tokio::time::timeout(args.timeout, read(args.deployment.as_ref()))
        .await
        .context("the API server did not answer in time")??;
    args.output
        .render(&values::convert(&karpenter, &args.given)?)
}

async fn read(named: Option<&(String, String)>) -> Result<Karpenter> {
    let client = connect().await?;
    let deployment: Deployment = match named {
        Some((namespace, name)) => (Api::namespaced(client.clone(), namespace).get(name).await)
            .with_context(|| format!("reading Deployment {namespace}/{name}"))?,
        None => find(&client).await?,
    };
    let namespace = deployment.namespace().unwrap_or_default();
    let (pod, container) = options::controller(&deployment)?;
    let mut config_maps = BTreeMap::new();
    for name in options::config_maps(container) {
        let map = Api::<ConfigMap>::namespaced(client.clone(), &namespace)
            .get_opt(name)
            .await
            .with_context(|| format!("reading ConfigMap {namespace}/{name}"))?;
        config_maps.extend(map.map(|map| (name.to_owned(), map.data.unwrap_or_default())));
    }
    let name = pod.service_account_name.as_deref().unwrap_or("default");
    let account = Api::<ServiceAccount>::namespaced(client, &namespace)
        .get_opt(name)
        .await
        .with_context(|| format!("reading ServiceAccount {namespace}/{name}"))?;
    Ok(Karpenter {
        deployment,
        config_maps,
        account: account.unwrap_or_default(),
    })
}

async fn find(client: &Client) -> Result<Deployment> {
    let found = Api::<Deployment>::all(client.clone())
        .list(&ListParams::default().labels(LABEL))
        .await
        .context("looking for Karpenter in every namespace; --deployment names it")?;
    match &found.items[..] {
        [one] => Ok(one.clone()),
        [] => bail!(
            "no Deployment is labelled {LABEL}; name Karpenter's with --deployment. AKS's node \
             auto-provisioning has none, and its nodes cannot be taken over: docs/migrate.md has \
             the way from there"
        ),
        several => {
            let name = |it: &Deployment| {
                format!("{}/{}", it.namespace().unwrap_or_default(), it.name_any())
            };
            let names = several.iter().map(name).join(", ");
            bail!("several Deployments are Karpenter's; choose with --deployment: {names}")
        }
    }
}
