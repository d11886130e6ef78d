//! Makes the calls that the machine trackers ask for, and gives them the replies.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::machines::{Job, ReadReply};
use super::{Listing, Origin, Provider};
use crate::api::Reason;
use crate::arm::{Listed, Urgency};
use crate::azure::{Azure, Created, Deleted, Failure, Machine, MachineLookup, NewMachine, PoolId};
use crate::telemetry;
use crate::telemetry::azure::BatchKind;
use crate::telemetry::process::DataSource;

/// A pass looks at every machine, so events that come together share one. To bound its share of the
/// processor, the gap between passes is this many times as long as the last one took, within these
/// limits.
const GAP_FACTOR: u32 = 30;
const LEAST_GAP: Duration = Duration::from_millis(15);
const LONGEST_GAP: Duration = Duration::from_millis(100);

impl Provider {
    pub(super) async fn execute_jobs(&self) -> anyhow::Result<()> {
        let default_pool = &self.0.pool;
        self.with_tracker(default_pool, |_, _| ());
        let (mut calls, mut fallen_back) = (JoinSet::new(), false);
        loop {
            let (began, turn) = (Instant::now(), telemetry::health::turn("provider"));
            let mut wake = began + self.0.settings.machine_list_interval;
            for pool in self.pools() {
                let (_, refill) = self.0.azure.allowance(pool.cluster());
                let always_listed = pool == *default_pool || self.owns_pool(&pool);
                let due = self.with_tracker(&pool, |tracker, now| {
                    tracker.set_call_time(Duration::from_secs_f64(refill.max(0.001).recip()));
                    (always_listed || tracker.is_used()).then(|| tracker.due_jobs(now.instant))
                });
                let Some(due) = due else {
                    self.publish(&pool, None);
                    continue;
                };
                wake = wake.min(due.wake);
                for job in due.jobs {
                    calls.spawn(self.clone().execute(pool.clone(), job));
                }
            }
            if fallen_back
                != self.with_tracker(default_pool, |tracker, now| {
                    tracker.has_fallen_back(now.instant)
                })
            {
                fallen_back = !fallen_back;
                telemetry::azure::batch_fallback(
                    default_pool.cluster().subscription(),
                    fallen_back,
                );
            }

            drop(turn);
            let gap = began.elapsed() * GAP_FACTOR;
            tokio::time::sleep(gap.clamp(LEAST_GAP, LONGEST_GAP)).await;
            tokio::select! {
                Some(call) = calls.join_next() => call.context("a call to Azure died")?,
                () = self.0.wake.notified() => {}
                () = tokio::time::sleep_until(wake) => {}
            }
            while let Some(call) = calls.try_join_next() {
                call.context("a call to Azure died")?;
            }
        }
    }

    async fn execute(self, pool: PoolId, job: Job) {
        let azure = &self.0.azure;
        match job {
            Job::Create => self.send_creates(&pool).await,
            Job::Delete => self.send_deletes(&pool).await,
            Job::List(urgency, sought) => self.list(&pool, urgency, sought).await,
            Job::Get(name) => self.get(&pool, &name).await,
            Job::Poll(operation) => {
                let reply = azure.poll(&operation, Urgency::Urgent).await;
                self.with_tracker(&pool, |tracker, now| {
                    tracker.polled(&operation, reply, now.instant)
                });
            }
            Job::CreatePool => {
                let result = match self.missing_pool_error(&pool) {
                    Some(error) => Err(error),
                    None => azure.create_machines_pool(&pool).await.map_err(Arc::new),
                };
                if result.is_ok() {
                    tracing::info!(pool = pool.name(), "created the Machines pool");
                }
                self.with_tracker(&pool, |tracker, now| {
                    tracker.pool_created(result, now.instant)
                });
            }
        }
    }

    async fn send_creates(&self, pool: &PoolId) {
        let permit = self.0.azure.permit(pool, Urgency::Urgent).await;
        let affordable = permit.machines();
        let call = self.with_tracker(pool, |tracker, now| tracker.take_creates(affordable, now));
        self.0.wake.notify_one();
        let Some(call) = call else { return };
        let Some((_, first, _)) = call.machines.first() else {
            return;
        };

        let machines: Vec<_> = (call.machines.iter())
            .map(|(name, spec, _)| NewMachine {
                name,
                zone: spec.zone,
                tags: &spec.tags,
            })
            .collect();
        telemetry::azure::batch_sent(
            pool.cluster().subscription(),
            BatchKind::Create,
            machines.len(),
        );
        let azure = self.traced(call.machines.iter().map(|(.., origin)| origin));
        let mut reply = azure
            .create_machines(permit, pool, &first.template, &machines)
            .await;
        if let Created::Accepted(Some(machine)) = &mut reply {
            machine.name.make_ascii_lowercase();
        }
        self.with_tracker(pool, |tracker, now| tracker.created(&call, reply, now));
    }

    async fn send_deletes(&self, pool: &PoolId) {
        let permit = self.0.azure.permit(pool, Urgency::Urgent).await;
        let call = self.with_tracker(pool, |tracker, now| tracker.take_deletes(now));
        self.0.wake.notify_one();
        let Some(call) = call else { return };

        let names: Vec<_> = call.machines.iter().map(|(name, _)| name).collect();
        telemetry::azure::batch_sent(
            pool.cluster().subscription(),
            BatchKind::Delete,
            names.len(),
        );
        let azure = self.traced(call.machines.iter().map(|(_, origin)| origin));
        let mut reply = azure.delete_machines(permit, pool, &names).await;
        if let (Deleted::NoPool, Some(error)) = (&reply, self.missing_pool_error(pool)) {
            reply = Deleted::Retry((*error).clone());
        }
        self.with_tracker(pool, |tracker, now| tracker.deleted(&call, reply, now));
    }

    async fn list(&self, pool: &PoolId, urgency: Urgency, sought: Option<BTreeSet<String>>) {
        let (started, wall) = (Instant::now(), Timestamp::now());
        let reply = match self.0.azure.machines(pool, urgency, sought.as_ref()).await {
            Ok(Some(Listed::Part(machines))) => {
                let machines = machines.into_iter().map(with_lowercase_name).collect();
                return self.with_tracker(pool, |tracker, now| {
                    tracker.listed_in_part(machines, started, now)
                });
            }
            Ok(Some(Listed::Whole(machines))) => {
                ReadReply::Found(machines.into_iter().map(with_lowercase_name).collect())
            }
            Ok(None) => self.no_pool(pool),
            Err(failure) => ReadReply::Failed(Arc::new(failure)),
        };
        let failure = match &reply {
            ReadReply::Failed(failure) => Some(failure.clone()),
            _ => None,
        };
        let machines = self.with_tracker(pool, |tracker, now| {
            tracker.listed(reply, started, now);
            tracker.machines()
        });
        if let Some(error) = failure {
            return tracing::warn!(pool = pool.name(), %error, "cannot list machines");
        }
        self.publish(
            pool,
            Some(Listing {
                pool: pool.clone(),
                started: wall,
                machines,
            }),
        );
        if *pool == self.0.pool {
            telemetry::process::synced(DataSource::Machines);
        }
    }

    async fn get(&self, pool: &PoolId, name: &str) {
        let started = Instant::now();
        let trace = self.with_tracker(pool, |tracker, _| tracker.trace(name));
        let azure = self.0.azure.traced(trace.as_slice());
        let found = match pool.machine(name) {
            Ok(id) => azure.machine(&id, Urgency::Urgent).await,
            Err(error) => Err(Failure::local(
                Reason::CreateInstanceFailed,
                error.to_string(),
            )),
        };
        let reply = match found {
            Ok(MachineLookup::Found(machine)) => {
                ReadReply::Found(Some(with_lowercase_name(*machine)))
            }
            Ok(MachineLookup::NotFound) if self.pool_is_in_doubt(pool) => self.no_pool(pool),
            Ok(MachineLookup::NotFound) => ReadReply::Found(None),
            Ok(MachineLookup::NoPool) => self.no_pool(pool),
            Err(failure) => ReadReply::Failed(Arc::new(failure)),
        };
        self.with_tracker(pool, |tracker, now| tracker.got(name, reply, started, now));
    }

    fn no_pool<T>(&self, pool: &PoolId) -> ReadReply<T> {
        self.missing_pool_error(pool)
            .map_or(ReadReply::NoPool, ReadReply::Failed)
    }

    /// Whether the last list found no such pool although it has live Nodes. A machine's 404 need
    /// not say which of the two is missing.
    fn pool_is_in_doubt(&self, pool: &PoolId) -> bool {
        let error = self.with_tracker(pool, |tracker, _| tracker.read_error());
        error.is_some() && error == self.missing_pool_error(pool)
    }

    /// If the pool has Ready Nodes, the error to report in place of "no such pool".
    fn missing_pool_error(&self, pool: &PoolId) -> Option<Arc<Failure>> {
        (self.0.has_live_nodes)(pool).then(|| {
            let message = format!(
                "Azure has no agent pool {pool}, yet Ready Nodes belong to it; \
                 check that AZURE_CLUSTER_ID names this cluster"
            );
            Arc::new(Failure::local(Reason::AzureUnavailable, message))
        })
    }

    /// Replaces or withdraws a pool's part of the inventory.
    fn publish(&self, pool: &PoolId, listing: Option<Listing>) {
        self.0.inventory.send_if_modified(|all| {
            let changes = listing.is_some() || all.iter().any(|old| old.pool == *pool);
            if changes {
                let others = all.iter().filter(|old| old.pool != *pool).cloned();
                *all = Arc::new(others.chain(listing).collect());
            }
            changes
        });
    }

    fn traced<'a>(&self, origins: impl Iterator<Item = &'a Origin>) -> Azure {
        let traces: Vec<_> = origins.filter_map(|origin| origin.trace).collect();
        self.0.azure.traced(&traces)
    }
}

fn with_lowercase_name(mut machine: Machine) -> Arc<Machine> {
    machine.name.make_ascii_lowercase();
    Arc::new(machine)
}
