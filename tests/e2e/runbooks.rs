//! Each runbook's first command shows its alert's cause. Most are tried by the tests that bring
//! that cause about anyway; the rest are tried here.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::json;
use windlass_sim::azure::{Fault, FaultKind, Operation};
use windlass_sim::harness::ApiFault;
use windlass_sim::manifests::{class, deployment, pdb, pool};
use windlass_sim::{Daemon, Object, Scenario, Testbed, tools, wait};

use crate::WINDLASS;

/// The daemon is in no pod here, so `kubectl exec` and `kubectl logs` are turned to its process.
const SHELL: &str = r#"
windlass() { "$WINDLASS" "$@"; }
kubectl() { case $1 in exec) shift 5; "$@" ;; logs) cat "$LOG" ;; *) "$KUBECTL" "$@" ;; esac; }
"#;

pub struct Runbook {
    alert: &'static str,
    subject: String,
}

pub fn runbook(alert: &'static str) -> Runbook {
    let subject = String::new();
    Runbook { alert, subject }
}

impl Runbook {
    /// Gives the name that the alert's labels hold.
    pub fn about(mut self, subject: &str) -> Self {
        subject.clone_into(&mut self.subject);
        self
    }

    /// A line of shell, or a whole query.
    pub fn first_command(&self) -> Result<String> {
        let path = tools::repository().join(format!("docs/runbooks/{}.md", self.alert));
        let page = std::fs::read_to_string(path)?;
        let block = page.split("```").nth(1).context("it has no command")?;
        let (language, text) = block.split_once('\n').context("it has no command")?;
        let lines = if language == "sh" { 1 } else { usize::MAX };
        let command = text.lines().take(lines).join(" ");
        Ok((command.replace("NAME", &self.subject)).replace("/ID", &format!("/{}", self.subject)))
    }

    /// Waits until the first command prints all these words.
    pub async fn shows(&self, bed: &Testbed, words: &[&str]) -> Result<()> {
        self.shows_with_log(bed, String::new, words).await
    }

    async fn shows_with_log(
        &self,
        bed: &Testbed,
        log: impl Fn() -> String,
        words: &[&str],
    ) -> Result<()> {
        let (command, file) = (self.first_command()?, bed.dir.join("kubectl-logs"));
        wait::until(&format!("`{command}` to show {words:?}"), async || {
            std::fs::write(&file, log())?;
            let mut shell = Command::new("sh");
            (shell.args(["-c", &format!("{SHELL}{command}")]).env_clear())
                .envs(bed.env())
                .envs(std::env::vars_os().filter(|(key, _)| key == "PATH"))
                .envs([("HOME", &bed.dir), ("LOG", &file)])
                .env("KUBECTL", tools::find("kubectl")?)
                .env("WINDLASS", WINDLASS);
            let ended = tokio::process::Command::from(shell).output().await?;
            let text = String::from_utf8([ended.stdout, ended.stderr].concat())?;
            let unwrapped = text.split_whitespace().join(" ");
            ensure!(words.iter().all(|it| unwrapped.contains(it)), "{text}");
            Ok(())
        })
        .await
    }

    async fn logs(&self, bed: &Testbed, daemon: &Daemon, words: &[&str]) -> Result<()> {
        self.shows_with_log(bed, || daemon.log(), words).await
    }
}

#[test]
fn some_test_tries_each_runbook() -> Result<()> {
    let mut search = Command::new("grep");
    search.args(["-rhoE", r#"runbook\("Windlass[A-Za-z]+"\)"#]);
    let tried = search.arg(tools::repository().join("tests/e2e")).output()?;
    let tried = String::from_utf8(tried.stdout)?;
    for page in std::fs::read_dir(tools::repository().join("docs/runbooks"))? {
        let name = page?.file_name().to_string_lossy().replace(".md", "");
        let is_tried = tried.contains(&format!("\"{name}\""));
        ensure!(is_tried || name == "README", "no test tries {name}");
    }
    Ok(())
}

#[tokio::test]
async fn first_commands_show_what_blocks_a_leader_a_pod_a_roll_a_drain_or_a_read() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": "karpenter-leader-election", "namespace": "kube-system"},
        "spec": {"holderIdentity": "karpenter-0", "leaseDurationSeconds": 15, "renewTime": "2026-01-01T00:00:00.000000Z"},
    });
    bed.apply([
        lease,
        class("default", json!({})),
        pool("main", json!({"disruption": {"budgets": [{"nodes": "0"}]}})),
        deployment("web", 1, "1", json!({})),
        deployment("huge", 1, "900", json!({})),
        pdb("web", json!({"minAvailable": 1})),
    ])
    .await?;
    let launch = bed.daemon().brisk().env("MACHINE_LIST_INTERVAL", "1s");
    let daemon = launch.start().await?;
    (runbook("WindlassNoLeader").shows(&bed, &["holderIdentity: karpenter-0"])).await?;
    let status = bed.windlass(&["status", "--system-namespace", "default"]);
    let status = tokio::process::Command::from(status).output().await?;
    let warnings = String::from_utf8(status.stderr)?;
    ensure!(
        warnings.contains("no replica has led since 2026-01-01")
            && warnings.contains("stored nothing in namespace default"),
        "{warnings}"
    );
    (runbook("WindlassPodsUnschedulable").shows(&bed, &["default/huge-", "900"])).await?;
    bed.kube.delete("deployments", "huge").await?;

    bed.await_running("web", 1).await?;
    let claim = bed.await_claims(1).await?.remove(0);
    let drift = json!({"spec": {"template": {"metadata": {"labels": {"new": "yes"}}}}});
    bed.kube.patch("nodepools", "main", drift).await?;
    let held = ["1 to go", "1 held by PodDisruptionBudget", "default/web"];
    runbook("WindlassDriftBlocked").shows(&bed, &held).await?;

    bed.kube.delete("nodeclaims", claim.name()).await?;
    (runbook("WindlassDeletionStuck").shows(&bed, &[claim.name(), "Draining"])).await?;
    bed.kube.delete("poddisruptionbudgets", "web").await?;
    (runbook("WindlassDeletionBudgetBurn").shows(&bed, &[claim.name(), "The drain took"])).await?;
    bed.await_running("web", 1).await?;

    let broken = bed.add_api_fault(ApiFault::refuse(500, "etcd is full").path("/nodepools/late"));
    bed.apply([pool("late", json!({}))]).await?;
    (runbook("WindlassReconcileErrors").logs(&bed, &daemon, &["etcd is full"])).await?;
    broken.remove();
    let denied = Fault::new(FaultKind::Denied).operation(Operation::ListMachines);
    bed.azure.add_fault(denied);
    let words = ["list_machines", "AuthorizationFailed"];
    (runbook("WindlassSyncStale").logs(&bed, &daemon, &words)).await?;
    bed.azure.clear_faults();
    bed.audit().await
}
