//! From an alert to its cause: a real Prometheus watches a healthy run and then five faults.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use windlass_sim::azure::{Fault, FaultKind, Operation, Step};
use windlass_sim::collector::Collector;
use windlass_sim::manifests::{class, daemon_set, deployment, on_demand, pool};
use windlass_sim::prometheus::Prometheus;
use windlass_sim::{Daemon, Object, Scenario, Testbed, tools, wait};

use super::{boards, json, run};
use crate::WINDLASS;
use crate::runbooks::runbook;

/// The rules' minutes pass in seconds.
const SPEED: &str = "60";
const USUAL_SIZE: &str = "Standard_D2s_v5";

struct Watched<'a> {
    bed: &'a Testbed,
    prometheus: Prometheus,
    since: Instant,
}

fn sizes(allowed: &[&str]) -> Value {
    let zonal = json!({"key": "topology.kubernetes.io/zone", "operator": "In", "values": ["westus2-1", "westus2-2"]});
    let requirements = [on_demand(allowed).items(""), &[zonal]].concat();
    json!({"spec": {"template": {"spec": {"requirements": requirements}}}})
}

impl Watched<'_> {
    /// A pool of one size, and an app of the same name that needs a node of it for each pod.
    async fn demand(&self, name: &str, size: &str, pods: usize) -> Result<()> {
        let mut spec = sizes(&[size])["spec"].take();
        spec["limits"] = json!({"cpu": "100"});
        self.bed.apply([pool(name, spec)]).await?;
        // The pool's counters must be scraped at zero for `increase` to see their first step.
        self.await_value(
            &format!("count(windlass_pool_ready{{pool='{name}'}} == 1)"),
            1,
        )
        .await?;
        let selector = json!({"template": {
            "metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "1s"}},
            "spec": {"nodeSelector": {"karpenter.sh/nodepool": name}},
        }});
        self.bed
            .apply([deployment(name, pods, "1", selector)])
            .await
    }

    async fn await_value(&self, expression: &str, wanted: usize) -> Result<()> {
        self.await_values(&[(expression, wanted)]).await
    }

    async fn await_values(&self, wanted: &[(&str, usize)]) -> Result<()> {
        wait::until("Prometheus to agree", async || {
            let mut wrong = Vec::new();
            for &(expression, count) in wanted {
                let value = self.prometheus.sum(expression).await?;
                wrong.extend(
                    (value != count as f64)
                        .then(|| format!("{expression} is {value}, not {count}")),
                );
            }
            ensure!(wrong.is_empty(), "{wrong:#?}");
            Ok(())
        })
        .await
    }

    /// The names of the alerts that have had such a series since the run began.
    async fn alerts_so_far(&self, series: &str) -> Result<BTreeSet<String>> {
        let window = self.since.elapsed().as_millis();
        let found = self
            .prometheus
            .query(&format!("max_over_time({series}[{window}ms])"))
            .await?;
        Ok(found
            .iter()
            .map(|alert| alert.text("/metric/alertname").to_owned())
            .collect())
    }

    async fn await_alert(&self, alert: &str) -> Result<()> {
        wait::until(alert, async || {
            let firing = self.prometheus.firing().await?;
            ensure!(firing.contains(alert), "only {firing:?} fire");
            Ok(())
        })
        .await
    }

    /// The alert fires, and `explain` gives the reason, these words and that alert's own runbook.
    async fn leads_to(&self, alert: &str, app: &str, reason: &str, words: &str) -> Result<Value> {
        self.await_alert(alert).await?;
        let page = format!(
            "docs/runbooks/{}.md",
            alert.split('/').next().unwrap_or_default()
        );
        ensure!(std::fs::read_to_string(tools::repository().join(&page))?.contains(reason));
        let pods = self.bed.kube.select("pods", &format!("app={app}")).await?;
        wait::until(&format!("explain to say {reason}"), async || {
            // While a pool launches one probe at a time, only one pod waits for a claim.
            let mut last = Value::Null;
            for pod in &pods {
                (last, _) = json(self.bed, &["explain", &format!("pod/{}", pod.name())]).await?;
                let right = last["reason"] == reason && last["runbook"] == page;
                if right && last.text("/message").contains(words) {
                    return Ok(last);
                }
            }
            anyhow::bail!("it says {last:#}")
        })
        .await
    }

    async fn recover(&self, app: &str, pods: usize) -> Result<()> {
        self.bed.azure.clear_faults();
        self.bed.await_running(app, pods).await.map(drop)
    }

    async fn healthy_run(&self) -> Result<()> {
        self.demand("healthy", USUAL_SIZE, 3).await?;
        self.bed.await_running("healthy", 3).await?;
        self.bed.kube.scale("deployments", "healthy", 2).await?;
        self.await_value("windlass_slo_events_total{verdict='in_time'}", 3 + 1)
            .await?;
        // One scrape that takes over its second, on a busy machine, makes WindlassDown pending.
        let mut ever = self
            .alerts_so_far("ALERTS{alertname!='WindlassDown'}")
            .await?;
        ever.extend(self.alerts_so_far("ALERTS{alertstate='firing'}").await?);
        // At this speed a healthy boot on a busy machine is overdue; `alerts/tests.yaml` has that case.
        ever.remove("WindlassBootsOverdue");
        ensure!(ever.is_empty(), "a healthy run raised {ever:?}");

        let (status, _) = json(self.bed, &["status"]).await?;
        ensure!(
            status["pools"][0]["readyNodes"] == 2 && status["inFlight"] == json!([]),
            "{status:#}"
        );
        let cost = status["pricePerHour"]
            .as_f64()
            .filter(|cost| *cost > 0.0)
            .context("status has no cost")?;
        self.await_value(
            &format!("abs(sum(windlass_pool_hourly_cost_dollars) - {cost}) < bool 1e-6"),
            1,
        )
        .await?;
        let nodes = self.bed.kube.list("nodes").await?;
        let (text, _) = run(self.bed, &["explain", &format!("node/{}", nodes[0].name())]).await?;
        ensure!(
            ["is up and", "limiter_wait", "Trace"]
                .iter()
                .all(|word| text.contains(word)),
            "{text}"
        );
        Ok(())
    }

    async fn drift(&self) -> Result<()> {
        let node = self
            .bed
            .kube
            .list("nodes")
            .await?
            .first()
            .context("no node")?
            .name()
            .to_owned();
        self.bed.azure.drift(&node)?;
        self.bed.kube.await_gone("nodes", &node).await?;
        let (said, _) = json(self.bed, &["explain", &format!("node/{node}")]).await?;
        ensure!(said.items("/removal/arriving").len() == 1, "{said:#}");
        self.bed.await_running("healthy", 2).await.map(drop)
    }

    async fn nodes_that_never_register(&self) -> Result<()> {
        self.bed
            .azure
            .add_fault(Fault::new(FaultKind::NeverRegisters).size("Standard_D2as_v5"));
        self.demand("stalled", "Standard_D2as_v5", 3).await?;
        runbook("WindlassBootsOverdue")
            .shows(self.bed, &["stalled-", "NodeNotFound"])
            .await?;
        let alert = "WindlassNodesNotJoining/RegistrationTimeout";
        wait::until("the probe's pod to name its machine", async || {
            let pods = self.bed.kube.select("pods", "app=stalled").await?;
            for pod in pods {
                let (said, _) =
                    json(self.bed, &["explain", &format!("pod/{}", pod.name())]).await?;
                let is_probe = said["traceId"].is_string() && said["machine"].is_string();
                if is_probe && said["reason"] == "RegistrationTimeout" {
                    return Ok(());
                }
            }
            anyhow::bail!("none does")
        })
        .await?;
        self.leads_to(alert, "stalled", "RegistrationTimeout", "")
            .await?;
        for page in [
            runbook("WindlassNodesNotJoining"),
            runbook("WindlassPoolBackingOff"),
            runbook("WindlassProvisioningBudgetBurn"),
            runbook("WindlassProvisioningStuck"),
        ] {
            page.about("stalled")
                .shows(self.bed, &["stalled", "RegistrationTimeout"])
                .await?;
        }
        self.await_alert("WindlassProvisioningStuck/NodeNotFound")
            .await?;
        self.await_alert("WindlassPoolBackingOff").await?;
        self.await_alert("WindlassProvisioningBudgetBurn").await?;
        // The pool probes with one machine, so the other pods' nodes are judged once it recovers.
        self.recover("stalled", 3).await?;
        self.await_alert("WindlassNodeReadyBudgetBurn").await?;
        let phases = runbook("WindlassNodeReadyBudgetBurn").first_command()?;
        let slowest = format!("count(topk(1, {phases}) and on (phase) {{phase='pod_pending'}})");
        self.await_value(&slowest, 1).await
    }

    /// The pool's one size cannot be had, until the runbook's first step allows another.
    async fn nothing_to_buy(
        &self,
        app: &str,
        fault: FaultKind,
        size: &str,
        alert: &str,
        words: &str,
    ) -> Result<()> {
        self.bed.azure.add_fault(Fault::new(fault).size(size));
        self.demand(app, size, 1).await?;
        let (_, reason) = alert.split_once('/').context("the alert has no reason")?;
        self.leads_to(alert, app, reason, words).await?;
        let page = match fault {
            FaultKind::Quota => runbook("WindlassQuotaExhausted"),
            _ => runbook("WindlassStockOut"),
        };
        let waiting = format!("Pods waiting with {reason}: 1");
        page.shows(self.bed, &[&waiting, "RETRY IN"]).await?;
        self.bed
            .kube
            .patch("nodepools", app, sizes(&[size, USUAL_SIZE]))
            .await?;
        self.recover(app, 1).await
    }

    async fn throttling(&self) -> Result<()> {
        let throttle = Fault::new(FaultKind::Throttle).operation(Operation::PutMachine);
        self.bed
            .azure
            .add_fault(throttle.delay(Duration::from_secs(1)));
        self.demand("throttled", USUAL_SIZE, 1).await?;
        self.leads_to("WindlassAzureThrottling", "throttled", "Throttled", "")
            .await?;
        runbook("WindlassAzureThrottling")
            .shows(self.bed, &["Pods waiting with Throttled"])
            .await?;
        self.recover("throttled", 1).await
    }

    async fn bad_credential(&self) -> Result<()> {
        self.bed
            .azure
            .add_fault(Fault::new(FaultKind::BadCredential));
        self.bed
            .azure
            .add_fault(Fault::new(FaultKind::ExpiredToken).count(1));
        self.demand("refused", USUAL_SIZE, 1).await?;
        let alert = "WindlassCredentialsFailing/CredentialRejected";
        self.leads_to(alert, "refused", "CredentialRejected", "AADSTS")
            .await?;
        runbook("WindlassCredentialsFailing")
            .shows(self.bed, &["FAIL credentials", "AADSTS"])
            .await?;
        self.recover("refused", 1).await
    }

    async fn only_the_right_alerts_fired_and_cleared(&self) -> Result<()> {
        // The slow burns are tickets about the budget that was spent, and rightly outlast the faults.
        self.await_value("count(ALERTS{long!~'1d|3d'})", 0).await?;
        let fired = self.alerts_so_far("ALERTS{alertstate='firing'}").await?;
        let expected = [
            "WindlassAzureThrottling",
            "WindlassBootsOverdue",
            "WindlassCredentialsFailing",
            "WindlassNodeReadyBudgetBurn",
            "WindlassNodesNotJoining",
            "WindlassPoolBackingOff",
            "WindlassProvisioningBudgetBurn",
            "WindlassProvisioningStuck",
            "WindlassQuotaExhausted",
            "WindlassStockOut",
        ];
        ensure!(fired.iter().eq(expected), "{fired:?} fired");
        Ok(())
    }

    /// Every count, windlass's and Karpenter's, against the simulator's own record.
    async fn counters_are_right(&self) -> Result<()> {
        let changes = self.bed.azure.changes();
        let steps = |wanted: fn(&Step) -> bool| {
            changes.iter().filter(|change| wanted(&change.step)).count()
        };
        let (made, refused) = (
            steps(|step| *step == Step::Created),
            steps(|step| matches!(step, Step::Failed(_))),
        );
        // A node for each pod of the six apps at their largest, and one in place of the drifted.
        let joined = (3 + 3 + 4) + 1;
        ensure!(
            made == steps(|step| *step == Step::Deleted) && made > joined + refused && refused >= 2
        );
        let requests = self.bed.azure.requests();
        let throttled = requests
            .iter()
            .filter(|request| request.status == 429)
            .count();
        let counts = [
            (
                "windlass_operations_started_total{operation='provision'}",
                made,
            ),
            (
                "windlass_operations_total{operation='provision',state='succeeded'}",
                joined,
            ),
            (
                "windlass_operations_total{state='failed',reason!='RegistrationTimeout'}",
                refused,
            ),
            (
                "windlass_operations_total{state='failed',reason='RegistrationTimeout'}",
                made - joined - refused,
            ),
            ("windlass_operations_total{operation='delete'}", made),
            ("windlass_provisioning_duration_seconds_count", joined),
            ("windlass_slo_events_total{slo='node_ready'}", joined),
            ("windlass_slo_events_total{slo='node_deleted'}", made),
            ("windlass_azure_throttled_total", throttled),
            (
                "windlass_azure_requests_total{outcome='throttled'}",
                throttled,
            ),
            (
                "windlass_azure_requests_total{operation='put_machine'}",
                self.bed.calls(Operation::PutMachine),
            ),
            (
                "windlass_azure_requests_total{operation='delete_machines'}",
                self.bed.calls(Operation::DeleteMachines),
            ),
            ("karpenter_nodeclaims_created_total", made),
            ("karpenter_nodeclaims_terminated_total", made),
            (
                "karpenter_nodeclaims_disrupted_total{reason='insufficient_capacity'}",
                refused,
            ),
            (
                "karpenter_cloudprovider_errors_total{method='Create'}",
                refused,
            ),
            ("karpenter_nodeclaims_created_total{reason='drifted'}", 1),
            ("karpenter_nodeclaims_disrupted_total{reason='drifted'}", 1),
            (
                "karpenter_voluntary_disruption_decisions_total{reason='drifted',decision='replace'}",
                1,
            ),
            ("karpenter_nodes_created_total", joined),
            ("karpenter_nodes_terminated_total", joined),
        ];
        self.await_values(&counts).await?;
        for (operation, whole) in [("provision", "provisioning"), ("delete", "deletion")] {
            let phases =
                format!("sum(windlass_phase_duration_seconds_sum{{operation='{operation}'}})");
            let gap =
                format!("abs({phases} - sum(windlass_{whole}_duration_seconds_sum)) < bool 1e-6");
            self.await_value(&gap, 1).await?;
        }
        Ok(())
    }
}

/// Background reads go on, so the two totals are compared until they are seen at the same instant.
async fn every_call_is_counted(bed: &Testbed, daemon: &Daemon) -> Result<()> {
    wait::until("the count of calls to equal Azure's", async || {
        let (metrics, name) = (daemon.metrics().await?, "windlass_azure_requests_total");
        let counted = metrics.sum(name, &[("subscription", &bed.azure.cluster().subscription)]);
        let received = bed.azure.requests().len();
        ensure!(counted == received as f64, "{counted} against {received}");
        Ok(())
    })
    .await
}

/// Karpenter's events for all that has happened, and for two pools that can launch nothing.
async fn check_events(bed: &Testbed) -> Result<()> {
    let classless = json!({"template": {"spec": {"nodeClassRef": {"name": "missing"}}}});
    bed.apply([
        pool("classless", classless),
        pool("sizeless", sizes(&["Standard_None"])["spec"].take()),
    ])
    .await?;
    for reason in [
        "Nominated",
        "FailedScheduling",
        "Evicted",
        "DoNotDisruptGracePeriodElapsed",
        "AsyncProvisioningError",
        "DisruptionLaunching",
        "DisruptionWaitingReadiness",
        "DisruptionTerminating",
        "NodeClassResolutionError",
        "NoCompatibleInstanceTypes",
    ] {
        // kube-scheduler raises FailedScheduling too.
        let ours = |event: &Value| {
            event["reason"] == reason && event["source"]["component"] == "karpenter"
        };
        wait::until(reason, async || {
            ensure!(
                bed.kube.list("events").await?.iter().any(ours),
                "no such event"
            );
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn each_fault_raises_its_alert_and_explain_gives_the_cause() -> Result<()> {
    let bed = Testbed::long(WINDLASS, Scenario::brisk()).await?;
    let collector = Collector::start(&bed.dir).await?;
    let endpoint = collector.http_url();
    let settings = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint.as_str()),
        ("KARPENTER_METRICS", "true"),
        ("METRICS_POOL_RETENTION", "1s"),
        ("REGISTRATION_TIMEOUT", "10s"),
        ("SLO_NODE_READY", "14s"),
        ("BATCH_MAX_DURATION", "2s"),
        ("LAUNCH_BACKOFF", "100ms"),
        ("UNEXPLAINED_FAILURE_AVOIDANCE", "1s"),
    ];
    let daemon = bed.daemon().brisk().envs(settings).start().await?;

    let mut generate = tools::python()?;
    generate
        .arg(tools::repository().join("alerts/generate.py"))
        .arg(&bed.dir)
        .args(["--speed", SPEED])
        // A healthy boot can take some seconds on a busy machine.
        .arg("--set=WindlassBootsOverdue.age=7m");
    tools::output(generate).await?;
    let (targets, rules) = ([daemon.metrics_address()], bed.dir.join("prometheus.yaml"));
    let prometheus = Prometheus::start(&bed.dir, &targets, &rules, Duration::from_secs(1)).await?;
    let mut watched = Watched {
        bed: &bed,
        prometheus,
        since: Instant::now(),
    };
    // Until its first scrape, some seconds in, Prometheus rightly finds windlass down.
    watched
        .await_value("max(windlass_leader) unless count(ALERTS)", 1)
        .await?;
    watched.since = Instant::now();
    bed.apply([
        class("default", json!({})),
        daemon_set("agent", "100m", json!({})),
    ])
    .await?;

    watched.healthy_run().await?;
    watched.drift().await?;
    watched.nodes_that_never_register().await?;
    let quota = "WindlassQuotaExhausted/SubscriptionQuotaReached";
    watched
        .nothing_to_buy(
            "quota",
            FaultKind::Quota,
            "Standard_F2s_v2",
            quota,
            "OperationNotAllowed",
        )
        .await?;
    let stock = "WindlassStockOut/ZonalAllocationFailure";
    watched
        .nothing_to_buy(
            "stock",
            FaultKind::Stockout,
            "Standard_E2s_v5",
            stock,
            "AllocationFailed",
        )
        .await?;
    watched.throttling().await?;
    watched.bad_credential().await?;

    for app in bed.kube.list("deployments").await? {
        bed.kube.scale("deployments", app.name(), 0).await?;
    }
    bed.await_claims(0).await?;
    let faults = [
        watched.counters_are_right().await,
        every_call_is_counted(&bed, &daemon).await,
        watched.only_the_right_alerts_fired_and_cleared().await,
        boards::check(&watched.prometheus).await,
        boards::check_karpenters_series(&watched.prometheus).await,
        boards::check_exemplars(&watched.prometheus, &collector).await,
        check_events(&bed).await,
    ];
    let faults: Vec<_> = faults
        .into_iter()
        .filter_map(Result::err)
        .map(|fault| format!("{fault:#}"))
        .collect();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    bed.kube.delete("nodepools", "healthy").await?;
    watched
        .await_value("count({pool='healthy'}) or count({nodepool='healthy'})", 0)
        .await?;
    bed.audit().await
}
