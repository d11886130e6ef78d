//! The statuses that windlass would write to classes and pools. A dry run cannot store them, and
//! the cluster may have none, or those of a controller that judges differently.

use std::collections::HashMap;
use std::sync::Arc;

use kube::ResourceExt;
use tokio::time::Instant;

use crate::api::conditions::READY;
use crate::api::{AksNodeClass, ConditionStatus, NodePool};
use crate::controllers::nodeclass::Sources;
use crate::controllers::{Context, nodeclass, nodepool};
use crate::model::Snapshot;

#[derive(Default)]
pub struct Statuses {
    classes: HashMap<String, Arc<AksNodeClass>>,
    pools: HashMap<String, Arc<NodePool>>,
}

impl Statuses {
    /// Judges as the two controllers do. `wake` is lowered to the time at which to do so again.
    pub async fn judge(ctx: &Context, sources: &Sources, wake: &mut Instant) -> Self {
        let mut judged = Self::default();
        let Some(market) = ctx.market() else {
            return judged;
        };
        for class in ctx.cluster.classes.all() {
            let class = nodeclass::judge(ctx, sources, &class, &market, wake).await;
            judged.classes.insert(class.name_any(), Arc::new(class));
        }
        for pool in ctx.cluster.pools.all() {
            if pool.class_ref().is_ours() {
                let class = judged.classes.get(&pool.class_ref().name).cloned();
                let pool = nodepool::judge(ctx, &pool, class).await.pool;
                judged.pools.insert(pool.name_any(), Arc::new(pool));
            }
        }
        judged
    }

    /// Whether some class has no verdict, because Azure has not answered about it.
    pub fn has_undecided_class(&self) -> bool {
        let mut ready = self.classes.values().map(|it| it.conditions().get(READY));
        ready.any(|it| it.is_none_or(|it| it.status == ConditionStatus::Unknown))
    }

    pub fn applied_to(&self, snapshot: &Snapshot) -> Snapshot {
        fn replace<K: ResourceExt>(all: &mut [Arc<K>], judged: &HashMap<String, Arc<K>>) {
            for object in all {
                if let Some(judged) = judged.get(&object.name_any()) {
                    *object = judged.clone();
                }
            }
        }
        let mut snapshot = snapshot.clone();
        replace(&mut snapshot.classes, &self.classes);
        replace(&mut snapshot.pools, &self.pools);
        snapshot
    }
}
