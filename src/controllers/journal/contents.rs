//! The journal as commands read it.

use std::collections::{BTreeMap, HashSet};

use anyhow::Context as _;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;

use super::format::{Entry, PENDING, Ring, Segment};
use super::life::NodeLife;
use super::wait::PodWait;
use crate::controllers::disruption::decide::MoveReport;

#[derive(Default)]
pub struct Journal {
    /// The nodes whose removal has begun, and the failed launches, in the order of their removal.
    pub lives: Vec<NodeLife>,
    pub moves: Vec<MoveReport>,
    /// The long waits that have ended.
    pub waits: Vec<PodWait>,
    /// How many entries or segments could not be read.
    pub damaged: usize,
    /// Set for each ring that has been overwritten: the time of its oldest entry.
    pub nodes_since: Option<Timestamp>,
    pub waits_since: Option<Timestamp>,
}

pub async fn fetch_map(api: &Api<ConfigMap>, name: &str) -> anyhow::Result<Option<ConfigMap>> {
    let map = api.get_opt(name).await;
    map.with_context(|| format!("reading ConfigMap {name}"))
}

/// The waits that had not ended when the leader last stored them.
pub async fn fetch_pending(api: &Api<ConfigMap>) -> anyhow::Result<Vec<PodWait>> {
    let map = fetch_map(api, PENDING).await?;
    Ok(map.map(read_pending).unwrap_or_default())
}

pub fn read_pending(map: ConfigMap) -> Vec<PodWait> {
    let segment = Segment::read(map);
    let entries = segment.iter().flat_map(Segment::entries);
    let wait = |entry| match entry? {
        Entry::Wait(wait) => Some(wait),
        _ => None,
    };
    entries.filter_map(wait).collect()
}

impl Journal {
    pub async fn fetch(api: &Api<ConfigMap>) -> anyhow::Result<Self> {
        let ring = async |ring: Ring| {
            let maps = ring.names().map(async |name| fetch_map(api, &name).await);
            let maps = futures::future::try_join_all(maps).await?;
            anyhow::Ok(maps.into_iter().flatten().collect())
        };
        let (nodes, waits) = tokio::try_join!(ring(Ring::Nodes), ring(Ring::Waits))?;
        Ok(tokio::task::spawn_blocking(|| Self::read(nodes, waits)).await?)
    }

    /// A write whose answer was lost is repeated, so an entry may be there twice.
    pub fn read(nodes: Vec<ConfigMap>, waits: Vec<ConfigMap>) -> Self {
        let mut journal = Self::default();
        let (mut lives, mut ended, mut is_overwritten) =
            (BTreeMap::new(), BTreeMap::new(), [false; 2]);
        for (ring, maps) in [(Ring::Nodes, nodes), (Ring::Waits, waits)] {
            let segments = maps.into_iter().map(Segment::read).collect_vec();
            journal.damaged += segments.iter().filter(|it| it.is_none()).count();
            for segment in segments.iter().flatten().sorted_by_key(|it| it.sequence) {
                is_overwritten[ring as usize] |= segment.sequence >= ring.segments();
                for entry in segment.entries() {
                    match entry {
                        None => journal.damaged += 1,
                        Some(Entry::Move(report)) => journal.moves.push(report),
                        Some(Entry::Wait(wait)) => {
                            _ = ended.insert((wait.since, wait.pod.clone()), wait)
                        }
                        Some(Entry::Node(mut life)) => {
                            let key = (life.claim.clone(), life.uid.clone());
                            if let Some(earlier) = lives.remove(&key) {
                                life.inherit(earlier);
                            }
                            lives.insert(key, *life);
                        }
                    }
                }
            }
        }
        let removed = |life: &NodeLife| life.deleted.or(life.gone);
        journal.lives = lives.into_values().sorted_by_key(removed).collect();
        journal.waits = ended.into_values().collect();
        let oldest = journal.lives.iter().find_map(removed);
        journal.nodes_since = oldest.filter(|_| is_overwritten[Ring::Nodes as usize]);
        let oldest = journal.waits.iter().filter_map(|wait| wait.ended).min();
        journal.waits_since = oldest.filter(|_| is_overwritten[Ring::Waits as usize]);
        journal
    }

    /// Adds the latest moves, which the leader may not have copied yet, and the nodes that only a
    /// move tells of. `is_live` tells whether a claim still exists.
    pub fn add_moves<'a>(
        &mut self,
        latest: impl Iterator<Item = &'a MoveReport>,
        is_live: impl Fn(&str) -> bool,
    ) {
        self.moves.extend(latest.cloned());
        let mut known: HashSet<_> = self.lives.iter().map(|life| life.claim.clone()).collect();
        let told = self.moves.iter().rev().flat_map(NodeLife::of_move);
        let told = told.filter(|life| !is_live(&life.claim) && known.insert(life.claim.clone()));
        self.lives.splice(..0, told);
    }

    /// The latest life of the claim or Node of this name.
    pub fn life_of(&self, name: &str) -> Option<&NodeLife> {
        self.lives.iter().rfind(|life| life.is_named(name))
    }

    /// The latest move that removed this claim.
    pub fn move_of(&self, claim: &str) -> Option<&MoveReport> {
        let removes = |report: &&MoveReport| report.leaving.iter().any(|it| it.claim == claim);
        self.moves.iter().rfind(removes)
    }
}
