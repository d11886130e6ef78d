//! Lists the cluster once, for commands that need no watch.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListMeta, ListParams, ObjectList};
use kube::core::{DeserializeGuard, Request};
use kube::runtime::watcher::Event;
use kube::{Client, Resource};
use serde::Deserialize;

use super::Cluster;
use super::trimmed::Trimmed;

const PAGE: u32 = 500;

/// What to list beside the kinds that every command needs.
pub struct Extras {
    pub pods: bool,
    /// Workloads and Services.
    pub workloads: bool,
}

#[derive(Deserialize)]
struct PageHead {
    metadata: ListMeta,
}

impl Cluster {
    pub async fn read(client: &Client, extras: Extras, timeout: Duration) -> Result<Arc<Self>> {
        let cluster = Arc::new(Self::new(extras.workloads));
        let _watches = cluster.watch_all_but(client, &Pod::kind(&()));
        let all = async {
            if extras.pods {
                cluster.list_pods(client).await.context("listing pods")?;
            }
            cluster.synced().await;
            anyhow::Ok(())
        };
        let lacking = || match cluster.blockers().join("; ") {
            others if others.is_empty() => "could not read the cluster's pods in time".into(),
            others => format!("could not read the cluster: {others}"),
        };
        (tokio::time::timeout(timeout, all).await.ok()).with_context(lacking)??;
        Ok(cluster)
    }

    /// Pods are most of a cluster's bytes, so each page is parsed while the next is fetched.
    async fn list_pods(self: &Arc<Self>, client: &Client) -> Result<()> {
        let (request, mut params) = (
            Request::new(Pod::url_path(&(), None)),
            ListParams::default().limit(PAGE),
        );
        let mut parsing = tokio::task::JoinSet::new();
        loop {
            let page = client.request_text(request.list(&params)?).await?;
            let next = serde_json::from_str::<PageHead>(&page)?.metadata.continue_;
            let cluster = self.clone();
            parsing.spawn_blocking(move || cluster.add_pods(&page));
            params.continue_token = next.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                break;
            }
        }
        while let Some(parsed) = parsing.join_next().await {
            parsed??;
        }
        Ok(())
    }

    fn add_pods(&self, page: &str) -> serde_json::Result<()> {
        let pods: Vec<Trimmed<Pod>> = match serde_json::from_str::<ObjectList<Pod>>(page) {
            Ok(list) => (list.into_iter().map(|pod| DeserializeGuard(Ok(pod)).into())).collect(),
            // This takes twice as long, and keeps one bad pod from hiding the others.
            Err(_) => serde_json::from_str::<ObjectList<_>>(page)?.items,
        };
        for pod in pods {
            self.pods.apply(Event::Apply(pod), |pod| pod.kept);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_cannot_be_read_hides_no_other() {
        let pod = |name, spec| json!({"metadata": {"name": name, "namespace": "a"}, "spec": spec});
        for (spec, count) in [
            (json!({"containers": []}), 2),
            (json!({"containers": 7}), 1),
        ] {
            let items = [pod("good", json!({"containers": []})), pod("other", spec)];
            let cluster = Cluster::new(false);
            let page = json!({"metadata": {}, "items": items}).to_string();
            cluster.add_pods(&page).unwrap();
            assert_eq!(cluster.pods.size(), count);
        }
    }
}
