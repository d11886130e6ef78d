//! Starts the watches, the provider and the controllers of machines, and stops the controllers
//! while a Karpenter is at work.

use std::sync::Arc;

use kube::{Api, Client};

use super::Settings;
use super::rival::Rivals;
use super::tasks::Tasks;
use crate::api::{Reason, labels};
use crate::azure::{Azure, PoolId};
use crate::cluster::Cluster;
use crate::cluster::events::{Events, Subject};
use crate::cluster::write::Writer;
use crate::controllers::stored_state::StateStore;
use crate::controllers::{self, Context, SharedState, metrics};
use crate::provider::Provider;
use crate::telemetry;

pub struct Machines {
    pub cluster: Arc<Cluster>,
    client: Client,
    azure: Azure,
    pool: PoolId,
}

impl Machines {
    /// Starts the watches. Followers keep them too, to show that they could take over.
    pub fn watch(
        client: Client,
        azure: Azure,
        pool: PoolId,
        settings: &Settings,
        tasks: &mut Tasks,
    ) -> Self {
        let spreads = &settings.controllers.policies.scheduler_config;
        let cluster = Arc::new(Cluster::new(!spreads.is_empty()));
        tasks.spawn("watches", cluster.watch(&client));
        let namespace = &settings.controllers.system_namespace;
        tasks.spawn("pause-watch", cluster.watch_pauses(&client, namespace));
        Self {
            cluster,
            client,
            azure,
            pool,
        }
    }

    /// Waits for a complete view and then for the lead. A replica that cannot see the cluster must
    /// not keep the Lease from one that can.
    pub async fn stand_by(&self, elected: impl Future<Output = ()>) {
        self.cluster.synced().await;
        tokio::select! {
            () = metrics::stand_by(&self.cluster) => {}
            () = elected => {}
        }
    }

    /// Runs the controllers, except while a Karpenter is at work, until a task ends.
    pub async fn lead(&self, settings: &Settings, tasks: &mut Tasks) -> anyhow::Error {
        if !settings.lease.disable_leader_election {
            let _turn = telemetry::health::turn("catching up");
            self.cluster.catch_up().await;
        }
        let rivals = Rivals::new(&settings.lease, &settings.controllers.system_namespace);
        let evidence = || rivals.evidence(settings.lease.rival_quiet_period);
        let take_turns = async {
            loop {
                rivals.watch_writes(&self.cluster);
                self.yield_to(&rivals, settings).await;
                let rival_appears = async {
                    while evidence().await.is_none() {
                        rivals.changed().await;
                    }
                };
                tokio::select! {
                    biased;
                    () = rival_appears => {}
                    error = self.control(settings, tasks) => return error,
                }
                // The controllers stop as on a lost Lease, so that no deadline runs and no write
                // counts as refused.
                tasks.stop().await;
                self.cluster.clear_listeners();
            }
        };
        tokio::select! {
            error = take_turns => error,
            () = rivals.watch_pods(self.client.clone()) => anyhow::anyhow!("the watch of Karpenter's pods ended"),
        }
    }

    /// Waits for as long as a Karpenter is at work, and says so. It writes nothing but events.
    async fn yield_to(&self, rivals: &Rivals, settings: &Settings) {
        let evidence = || rivals.evidence(settings.lease.rival_quiet_period);
        let Some(first) = evidence().await else {
            return;
        };
        tracing::error!(
            evidence = first,
            "a Karpenter is at work, so windlass writes nothing until it stops"
        );
        telemetry::process::yielding_to_rival(true);
        let (events, send_events) = Events::new(self.client.clone());
        let announce = async {
            let message = format!("{first}. windlass writes nothing until Karpenter stops");
            while evidence().await.is_some() {
                let pools = self.cluster.pools.all();
                for pool in pools.iter().filter(|pool| pool.class_ref().is_ours()) {
                    events.warning(
                        Subject::of(&**pool),
                        Reason::RivalProvisioner.as_str(),
                        &message,
                    );
                }
                rivals.changed().await;
            }
        };
        tokio::select! {
            () = announce => {}
            // Neither of these ends.
            _ = futures::future::join(send_events, metrics::stand_by(&self.cluster)) => {}
        }
        telemetry::process::yielding_to_rival(false);
        tracing::info!("Karpenter has stopped, so windlass goes on");
    }

    /// Runs the controllers until one ends.
    pub async fn control(&self, settings: &Settings, tasks: &mut Tasks) -> anyhow::Error {
        let cluster = self.cluster.clone();
        let has_live_nodes = move |pool: &PoolId| {
            cluster.nodes.all().iter().any(|node| {
                node.is_ready() && node.label(labels::AKS_AGENT_POOL) == Some(pool.name())
            })
        };
        let provider = Provider::new(
            self.azure.clone(),
            self.pool.clone(),
            settings.provider.clone(),
            has_live_nodes,
        );
        let (events, send_events) = Events::new(self.client.clone());
        tasks.spawn("events", send_events);
        let namespace = &settings.controllers.system_namespace;
        let mut controller_settings = settings.controllers.clone();
        controller_settings.karpenter_namespace =
            Some(settings.lease.leader_election_namespace.clone());
        let ctx = Arc::new(Context {
            client: self.client.clone(),
            cluster: self.cluster.clone(),
            writer: Writer::new(self.client.clone(), self.cluster.clone()),
            azure: self.azure.clone(),
            provider: provider.clone(),
            machines_pool: self.pool.clone(),
            events,
            stored: StateStore::load(Api::namespaced(self.client.clone(), namespace)).await,
            shared: SharedState::default(),
            settings: controller_settings,
        });
        let wanted = if settings.dry_run {
            controllers::dry_run_tasks
        } else {
            controllers::tasks
        };
        for (name, task) in wanted(&ctx) {
            tasks.spawn(name, task);
        }
        let mut market = provider.catalog();
        tasks.spawn("identity", async move {
            let read = market.wait_for(Option::is_some).await?.clone();
            read.inspect(|read| {
                telemetry::identify_cluster(&read.facts.name, Some(&read.facts.region))
            });
            std::future::pending().await
        });
        tasks.first_exit().await
    }
}
