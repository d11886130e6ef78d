//! Signing in, with each kind of credential.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use windlass_sim::azure::{Credential, Fault, FaultKind, Operation};
use windlass_sim::manifests::{class, pool};
use windlass_sim::{Scenario, Testbed, wait};

use crate::WINDLASS;

/// Every other test uses workload identity.
#[tokio::test]
async fn a_secret_and_a_managed_identity_work_and_outlive_a_revoked_token() -> Result<()> {
    for credential in [Credential::ClientSecret, Credential::ManagedIdentity] {
        let mut scenario = Scenario::brisk();
        scenario.azure.credential = credential;
        let bed = Testbed::with(WINDLASS, scenario).await?;
        bed.azure.add_fault(Fault {
            writes: Some(true),
            ..Fault::new(FaultKind::ExpiredToken).count(1)
        });
        // As under the roles of the install guide.
        bed.azure.add_fault(Fault {
            operation: Some(Operation::ListVms),
            ..Fault::new(FaultKind::Denied)
        });
        let daemon = bed
            .daemon()
            .brisk()
            .env("LOG_LEVEL", "debug")
            .start()
            .await?;
        bed.apply([
            class("default", json!({})),
            pool("a", json!({"replicas": 1})),
        ])
        .await?;
        bed.await_claims(1).await?;
        ensure!(
            bed.azure.token_requests() == 2,
            "{} tokens",
            bed.azure.token_requests()
        );

        wait::until("the look for plain VMs to be refused", async || {
            let metrics = daemon.metrics().await?;
            let refused = [("operation", "read_vms"), ("outcome", "forbidden")];
            ensure!(metrics.sum("windlass_azure_requests_total", &refused) > 0.0);
            Ok(())
        })
        .await?;
        let denied = [("reason", "PermissionDenied")];
        let metrics = daemon.metrics().await?;
        ensure!(metrics.sum("windlass_azure_access_failing", &denied) == 0.0);

        let help = windlass_sim::tools::output(bed.windlass(&["run", "--help"])).await?;
        let shown = [daemon.log(), daemon.metrics().await?.text, help].concat();
        ensure!(!shown.contains("Bearer "));
        if credential == Credential::ClientSecret {
            let secret = bed
                .azure
                .env()
                .into_iter()
                .find(|(name, _)| name == "AZURE_CLIENT_SECRET");
            ensure!(!shown.contains(&secret.context("the simulator set no secret")?.1));
        }
        bed.audit().await?;
    }
    Ok(())
}
