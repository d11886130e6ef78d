//! The identity, arguments and settings that the Helm chart gives the daemon.

use anyhow::{Context, Result, ensure};

use super::Testbed;
use crate::kube_api::{Object, documents};
use crate::tools;

const NAMESPACE: &str = "kube-system";
const ACCESS_KINDS: [&str; 7] = [
    "ServiceAccount",
    "ClusterRole",
    "ClusterRoleBinding",
    "Role",
    "RoleBinding",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
];

pub(super) struct Chart {
    pub token: String,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
}

impl Chart {
    /// Renders the chart and applies its ServiceAccount and roles. Its Deployment is only read, as
    /// its pods would never run here.
    pub async fn grant(bed: &Testbed, more_values: &str) -> Result<Self> {
        let values = format!(
            "clusterId={},clientId=test,image.repository=windlass,{more_values}",
            bed.azure.cluster().id()
        );
        let arguments = [
            "template",
            "under-test",
            "--namespace",
            NAMESPACE,
            "--set",
            "crds.install=false",
            "--set",
            &values,
        ];
        let mut helm = bed.tool("helm", &arguments)?;
        let chart = tools::repository().join("charts/windlass");
        ensure!(
            chart.is_dir(),
            "this needs the checkout's {}",
            chart.display()
        );
        helm.arg(chart);
        let objects = documents(&tools::output(helm).await?)?;
        bed.apply(
            objects
                .iter()
                .filter(|object| ACCESS_KINDS.contains(&object.text("/kind")))
                .cloned(),
        )
        .await?;

        let deployment = objects.iter().find(|object| object["kind"] == "Deployment");
        let pod = &deployment.context("the chart has no Deployment")?["spec"]["template"]["spec"];
        let account = format!("{NAMESPACE}/{}", pod.text("/serviceAccountName"));
        let literals = pod
            .items("/containers/0/env")
            .iter()
            .filter(|variable| variable["value"].is_string());
        Ok(Self {
            token: bed.kube.service_account_token(&account).await?,
            args: pod
                .items("/containers/0/args")
                .iter()
                .map(|arg| arg.text("").to_owned())
                .collect(),
            env: literals
                .map(|variable| {
                    (
                        variable.text("/name").to_owned(),
                        variable.text("/value").to_owned(),
                    )
                })
                .collect(),
        })
    }
}
