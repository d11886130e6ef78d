//! Parses the KIND/NAME argument of `windlass explain`.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub(super) enum TargetKind {
    Pod,
    Node,
    NodeClaim,
    NodePool,
    AgentPool,
    NodeGroup,
}

#[derive(Clone, Debug)]
pub(super) struct Target {
    pub kind: TargetKind,
    pub name: String,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('/').filter(|(_, name)| !name.is_empty());
        let (kind, name) = parts.ok_or("write KIND/NAME, as in pod/web-1")?;
        // `kubectl get -o name` puts the API group after a dot.
        let kind = kind
            .split('.')
            .next()
            .unwrap_or_default()
            .to_ascii_lowercase();
        let kind = match kind.strip_suffix('s').unwrap_or(&kind) {
            "pod" | "po" => TargetKind::Pod,
            "node" | "no" => TargetKind::Node,
            "nodeclaim" => TargetKind::NodeClaim,
            "nodepool" | "pool" => TargetKind::NodePool,
            "agentpool" => TargetKind::AgentPool,
            "nodegroup" => TargetKind::NodeGroup,
            _ => {
                return Err(
                    "the kind must be pod, node, nodeclaim, nodepool, agentpool or nodegroup",
                );
            }
        };
        Ok(Self {
            kind,
            name: name.to_owned(),
        })
    }
}
