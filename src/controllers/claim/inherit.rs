//! Claims made from another's YAML, as by a restore or a copy. They come with its annotations and
//! without its status.

use kube::ResourceExt;

use super::pass::Pass;
use crate::api::annotations;
use crate::api::record::{self, Record};
use crate::azure::MachineId;
use crate::plan;

/// What a claim's annotations say of one particular machine.
const PARTICULARS: [&str; 7] = [
    annotations::MACHINE_ID,
    annotations::IN_PLACE_UPDATE_HASH,
    annotations::TERMINATION_TIMESTAMP,
    record::ANNOTATION,
    record::OFFERING,
    record::TRACEPARENT,
    record::REMOVAL_TRACEPARENT,
];

impl Pass<'_> {
    /// Keeps what is true of this claim. A restored one gets its Node back before anything else,
    /// so that its machine cannot go undrained; a copy must not touch the original's.
    pub(super) fn sort_inheritance(&mut self) {
        let named = machine(self.claim.annotation(annotations::MACHINE_ID));
        let Some(id) = named.filter(|_| self.claim.provider_id().is_none()) else {
            return;
        };
        let own = plan::machine::name(&self.claim.name_any());
        // Only a restore loses the provider ID of a claim that has had a Node.
        let from_elsewhere = self.record.registered.is_some()
            && id.pool().cluster() != self.ctx.machines_pool.cluster();
        if from_elsewhere || !id.name().eq_ignore_ascii_case(&own) {
            let all = self.claim.annotations_mut();
            all.retain(|key, _| !PARTICULARS.contains(&key.as_str()));
            self.record = Record::default();
            return;
        }
        if self.record.prepared.is_some() && self.record.registered.is_none() {
            return;
        }
        // Registration copies a claim's annotations to its Node.
        let node = self.ctx.cluster.nodes.all().into_iter().find(|node| {
            let named = node.annotations.get(annotations::MACHINE_ID);
            machine(named.map(String::as_str)).is_some_and(|named| named == id)
        });
        match node {
            Some(node) => self.status().provider_id = node.provider_id.clone(),
            // The clocks of the earlier life would have run out already.
            None if self.record.registered.is_some() => {
                self.record = Record {
                    prepared: Some(self.now),
                    price: self.record.price,
                    ..Record::default()
                }
            }
            None => {}
        }
    }
}

fn machine(annotation: Option<&str>) -> Option<MachineId> {
    annotation?.parse().ok()
}
