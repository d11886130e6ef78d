//! `windlass pause`, `resume` and `retry`. Each writes a ConfigMap as the person who runs it, so
//! RBAC decides who may, and then waits for the leader to note the order in its stored state.

pub mod pause;
pub mod retry;

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use itertools::Itertools;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::output::Output;
use super::view::connect;
use crate::api::{NodePool, setting};
use crate::cluster::write::status_code;
use crate::controllers::stored_state::{self, StoredState};

const DEFAULT_NAMESPACE: &str = "kube-system";
const POLL: Duration = Duration::from_millis(100);
const UNCONFIRMED: &str = "No leader has confirmed this yet. It is stored for the next one; \
                           `windlass doctor` says who leads.";

#[derive(clap::Args)]
pub struct OrderArgs {
    /// Only this NodePool [default: the whole cluster]
    #[arg(long, value_name = "NAME", value_parser = setting::object_name)]
    pool: Option<String>,
    /// The namespace that windlass runs in; found by itself if you may list ConfigMaps
    #[arg(long, env = "SYSTEM_NAMESPACE", value_parser = setting::namespace)]
    system_namespace: Option<String>,
    /// How long to wait for the daemon to confirm
    #[arg(long, default_value = "2s", value_parser = setting::wait)]
    wait: Duration,
    /// How long to wait for the cluster
    #[arg(long, default_value = "60s", value_parser = setting::period)]
    timeout: Duration,
    #[command(flatten)]
    output: Output,
}

impl OrderArgs {
    async fn in_time<T>(&self, order: impl Future<Output = Result<T>>) -> Result<T> {
        let done = tokio::time::timeout(self.timeout.saturating_add(self.wait), order).await;
        done.context("the API server did not answer in time")?
    }
}

/// The windlass that an order is for.
struct Install {
    client: Client,
    namespace: String,
    maps: Api<ConfigMap>,
}

fn is_forbidden(error: &kube::Error) -> bool {
    status_code(error) == Some(403)
}

impl Install {
    async fn find(args: &OrderArgs) -> Result<Self> {
        let client = connect().await?;
        let namespace = match &args.system_namespace {
            Some(namespace) => namespace.clone(),
            None => find_namespace(&client).await?,
        };
        Ok(Self {
            maps: Api::namespaced(client.clone(), &namespace),
            client,
            namespace,
        })
    }

    /// An order for a misspelt pool would seem to work, and do nothing.
    async fn check_pool(&self, pool: Option<&str>) -> Result<Option<NodePool>> {
        let Some(pool) = pool else { return Ok(None) };
        let pools = Api::<NodePool>::all(self.client.clone());
        match pools.get_opt(pool).await {
            Ok(None) => bail!("there is no NodePool {pool}"),
            Err(error) if !is_forbidden(&error) => Err(error).context("reading the NodePool"),
            read => Ok(read.ok().flatten()),
        }
    }

    /// Who the API server takes the caller for; empty if it does not say.
    async fn caller(&self) -> String {
        let reviews = Api::<SelfSubjectReview>::all(self.client.clone());
        let review = reviews
            .create(&Default::default(), &Default::default())
            .await;
        let name = review.ok().and_then(|it| it.status?.user_info?.username);
        name.unwrap_or_default()
    }

    /// Merges `change` into a ConfigMap, so that two people's orders do not overwrite each other.
    async fn write(&self, name: &str, change: Value) -> Result<ConfigMap> {
        let write = async {
            let (params, change) = (PatchParams::default(), Patch::Merge(change));
            match self.maps.patch(name, &params, &change).await {
                Err(error) if status_code(&error) == Some(404) => {}
                done => return done,
            }
            // RBAC can limit a create to one name only when it comes as an apply.
            let empty =
                json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}});
            let as_apply = PatchParams::apply("windlass/orders");
            self.maps
                .patch(name, &as_apply, &Patch::Apply(empty))
                .await?;
            self.maps.patch(name, &params, &change).await
        };
        write.await.map_err(|error| self.explain(name, error))
    }

    fn explain(&self, name: &str, error: kube::Error) -> anyhow::Error {
        match error {
            kube::Error::Api(status) if status.code == 403 => anyhow::anyhow!(
                "{}. The chart's ClusterRole *{} grants what this command needs",
                status.message,
                name.trim_start_matches("windlass")
            ),
            kube::Error::Api(status) => anyhow::anyhow!("{}", status.message),
            error => error.into(),
        }
        .context(format!("using ConfigMap {}/{name}", self.namespace))
    }

    /// Whether the leader's state comes to show the order within `wait`. If nothing shows that a
    /// windlass runs in the namespace at all, it takes back what ConfigMap `name` holds, and fails.
    async fn confirm(
        &self,
        name: &str,
        wait: Duration,
        shows: impl Fn(&StoredState) -> bool,
    ) -> Result<bool> {
        let deadline = tokio::time::Instant::now() + wait;
        loop {
            let map = match self.maps.get_opt(stored_state::CONFIG_MAP).await {
                Err(error) if is_forbidden(&error) => return Ok(false),
                read => read.context("the order is stored, but its confirmation cannot be read")?,
            };
            let data = map.as_ref().and_then(|map| map.data.as_ref());
            if data.is_some_and(|data| shows(&StoredState::decode(data))) {
                return Ok(true);
            }
            if deadline <= tokio::time::Instant::now() {
                if map.is_none() && !wait.is_zero() {
                    self.write(name, json!({"data": null})).await?;
                    bail!(
                        "no windlass seems to run in namespace {}, so the order was taken back; \
                         check --system-namespace, or give --wait 0 to store it all the same",
                        self.namespace
                    );
                }
                return Ok(false);
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

/// A daemon that has had nothing to store leaves no sign, so the default is then tried.
async fn find_namespace(client: &Client) -> Result<String> {
    let named =
        ListParams::default().fields(&format!("metadata.name={}", stored_state::CONFIG_MAP));
    let maps = Api::<ConfigMap>::all(client.clone());
    let found = match maps.list_metadata(&named).await {
        Err(error) if is_forbidden(&error) => Vec::new(),
        listed => listed.context("looking for windlass's ConfigMap")?.items,
    };
    match &found
        .iter()
        .filter_map(ResourceExt::namespace)
        .collect_vec()[..]
    {
        [] => Ok(DEFAULT_NAMESPACE.into()),
        [one] => Ok(one.clone()),
        many => bail!(
            "windlass has state in several namespaces ({}); pass --system-namespace",
            many.join(", ")
        ),
    }
}
