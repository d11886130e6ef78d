//! Signs that a report is not about a windlass at work.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::{Api, Client};

use crate::api::setting;

/// Allows for a handover, and for this machine's clock.
const SLACK: SignedDuration = SignedDuration::from_secs(10);

#[derive(clap::Args)]
pub struct LeaseArgs {
    /// The daemon's Lease, which shows whether a replica leads
    #[arg(long, env = "LEADER_ELECTION_NAME", default_value = "karpenter-leader-election", value_parser = setting::object_name, hide_short_help = true)]
    leader_election_name: String,
    /// The Lease's namespace
    #[arg(long, env = "LEADER_ELECTION_NAMESPACE", default_value = "kube-system", value_parser = setting::namespace, hide_short_help = true)]
    leader_election_namespace: String,
}

impl LeaseArgs {
    /// A Lease that is absent or may not be read shows nothing.
    pub async fn warning(&self, client: &Client) -> Option<String> {
        let (namespace, name) = (&self.leader_election_namespace, &self.leader_election_name);
        let leases = Api::<Lease>::namespaced(client.clone(), namespace);
        let renewed = lapsed(&leases.get(name).await.ok()?.spec?, Timestamp::now())?;
        Some(format!(
            "no replica has led since {renewed:.0}, by the Lease {namespace}/{name}. Without a \
             leader no node is launched or removed; see docs/runbooks/WindlassNoLeader.md"
        ))
    }
}

/// When the Lease was last renewed, if it has run out since.
fn lapsed(lease: &LeaseSpec, now: Timestamp) -> Option<Timestamp> {
    let renewed = lease.renew_time.as_ref()?.0;
    let term = SignedDuration::from_secs(lease.lease_duration_seconds?.into());
    (now.duration_since(renewed) > term + SLACK).then_some(renewed)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

    use super::*;

    #[test]
    fn a_lease_has_lapsed_a_little_after_its_term() {
        let lease = LeaseSpec {
            renew_time: Some(MicroTime(Timestamp::UNIX_EPOCH)),
            lease_duration_seconds: Some(15),
            ..LeaseSpec::default()
        };
        let at = |second| lapsed(&lease, Timestamp::from_second(second).unwrap());
        assert_eq!(
            [at(-9), at(25), at(26)],
            [None, None, Some(Timestamp::UNIX_EPOCH)]
        );
    }
}
