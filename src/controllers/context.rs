//! What the controllers of machines share: clients, caches, settings and each other's state.

use std::sync::Arc;

use jiff::Timestamp;
use kube::{Client, CustomResourceExt, ResourceExt};

use super::cost::used::UsedNodes;
use super::crds::unknown_fields::UnknownFieldCheck;
use super::garbage::counts::LatestOrphanCounts;
use super::journal::recorder::Recorder;
use super::nodeclaim::ceilings::CeilingTracker;
use super::nodeclaim::fresh::FreshClaims;
use super::nodeclass::subnet_sizes::SubnetSizes;
use super::nodepool::shortfalls::Shortfalls;
use super::pricing::overlay_cache::OverlayCache;
use super::provisioning::demand::Demand;
use super::provisioning::registration_health::RegistrationHealth;
use super::provisioning::submissions::Submissions;
use super::settings::Settings;
use super::stored_state::StateStore;
use crate::api::conditions::LAUNCHED;
use crate::api::record::Cause;
use crate::api::unknown::UnknownField;
use crate::api::{NodeClaim, OfferingKey, Reason};
use crate::azure::{Azure, PoolId};
use crate::catalog::reserved;
use crate::cluster::Cluster;
use crate::cluster::events::Events;
use crate::cluster::write::Writer;
use crate::model::Snapshot;
use crate::provider::Provider;
use crate::scheduling::Market;
use crate::scheduling::pricing::{Commitments, Overlays};

pub struct Context {
    /// Its writes are refused unless this replica leads.
    pub client: Client,
    pub cluster: Arc<Cluster>,
    pub writer: Writer,
    pub azure: Azure,
    pub provider: Provider,
    /// Where new machines go.
    pub machines_pool: PoolId,
    pub events: Events,
    pub stored: Arc<StateStore>,
    pub shared: SharedState,
    pub settings: Settings,
}

/// What one controller knows and others read. It is not stored: a new leader rebuilds it. Each
/// part is defined in the folder of the controller that owns it.
#[derive(Default)]
pub struct SharedState {
    pub(super) demand: Demand,
    pub(super) submissions: Submissions,
    pub(super) registrations: RegistrationHealth,
    pub(super) fresh_claims: FreshClaims,
    pub(super) ceilings: CeilingTracker,
    pub(super) shortfalls: Shortfalls,
    pub(super) subnets: SubnetSizes,
    pub(super) overlays: OverlayCache,
    pub(super) orphans: LatestOrphanCounts,
    pub(super) used: UsedNodes,
    pub(super) unknown_fields: UnknownFieldCheck,
    pub(super) journal: Recorder,
}

impl Context {
    /// The market without its quota and ceilings, which cost a look at every claim. It serves to price
    /// nodes, and not to plan them.
    pub fn prices(&self) -> Option<Market> {
        let read = self.provider.catalog().borrow().clone()?;
        let (stored, commitments) = (self.stored.read(), self.cluster.commitments.all());
        let market = Market {
            catalog: read.catalog.clone(),
            facts: read.facts.clone(),
            unavailable: stored.unavailable.clone(),
            learned: stored.learned.clone(),
            commitments: Commitments::new(&commitments, &read.catalog.region, Timestamp::now()),
            ..Market::default()
        };
        let overlays = self.overlays(&market);
        Some(Market { overlays, ..market })
    }

    /// What can be bought just now; `None` until Azure has been read once.
    pub fn market(&self) -> Option<Market> {
        let (market, shared) = (self.prices()?, &self.shared);
        let claims = shared.submissions.with_claims(|| self.cluster.claims.all());
        let unlaunched = claims
            .iter()
            .filter(|claim| !claim.conditions().is_true(LAUNCHED) && !claim.is_deleting());
        let unlaunched = unlaunched.filter_map(|claim| {
            Some((
                claim.metadata.name.as_deref()?,
                OfferingKey::from_labels(claim.labels())?,
            ))
        });
        let reserved = reserved::holders(&claims, &self.cluster.classes.all());
        let quota = self.provider.quota(unlaunched, &reserved);
        let ceilings =
            (shared.ceilings).current(claims, &self.cluster, &shared.subnets, &market.facts);
        Some(Market {
            quota,
            ceilings,
            ..market
        })
    }

    /// The overlays in force, on a market whose catalogue and facts are set.
    pub(super) fn overlays(&self, market: &Market) -> Arc<Overlays> {
        match self.settings.feature_gates.node_overlay {
            true => self.shared.overlays.current(&self.cluster, market),
            false => Arc::default(),
        }
    }

    /// Whether a pause holds the claim at this instant. It is asked just before a write, which may
    /// have been decided before the pause came.
    pub fn is_paused(&self, claim: &NodeClaim) -> bool {
        let pauses = self.cluster.pauses();
        pauses.of_claim(claim, Timestamp::now()).is_some()
    }

    /// The cluster as scheduling reads it.
    pub fn snapshot(&self) -> Snapshot {
        self.prepared(self.cluster.snapshot())
    }

    pub(super) fn prepared(&self, mut snapshot: Snapshot) -> Snapshot {
        if !self.settings.feature_gates.capacity_buffer {
            snapshot.buffers.clear();
        }
        snapshot.prepare(&self.settings.policies.scheduler_config);
        snapshot
    }

    /// The market, unless nothing may be launched: claims made then would only queue up and grow stale.
    pub fn open_market(&self) -> Option<Market> {
        self.market().filter(|market| {
            self.provider.suspension().is_none()
                && !self
                    .shared
                    .subnets
                    .is_any_awaited(&self.cluster.classes.all(), &market.facts)
        })
    }

    /// Why [`Self::market`] or [`Self::open_market`] gives nothing.
    pub fn why_no_market(&self) -> Cause {
        let first = self.provider.blockers().into_iter().next();
        first.unwrap_or_else(|| {
            Cause::new(Reason::AwaitingAzure, "reading sizes and prices from Azure")
        })
    }

    /// Has the provider read the quota again soon, if any of `reasons` says that it has run out.
    pub fn note_quota_shortage(&self, reasons: impl IntoIterator<Item = Reason>) {
        let of_quota = [
            Reason::SubscriptionQuotaReached,
            Reason::RegionalQuotaReached,
        ];
        if reasons.into_iter().any(|reason| of_quota.contains(&reason)) {
            self.provider.quota_is_short();
        }
    }

    /// The refusal of those `fields` of a `K` that do not hold their default, if there are any.
    pub(super) async fn judge_unknown<K: CustomResourceExt>(
        &self,
        fields: Vec<UnknownField>,
    ) -> kube::Result<Option<String>> {
        let lifetime = self.settings.classes.class_refresh_interval;
        self.shared
            .unknown_fields
            .refusal::<K>(&self.client, fields, lifetime)
            .await
    }
}
