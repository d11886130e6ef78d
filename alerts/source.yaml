# The source of prometheus.yaml, azure-monitor.json and the chart's rules. Edit it, then run
# `make generate`.
#
# In an expression, every metric gets job="windlass", seconds(15m) becomes 900, and $NAME is one of
# the patterns below. Each alert needs a page in docs/runbooks and cases in tests.yaml.
#
# <name> is one of the alert's `thresholds`, which the chart lets users set; docs/alerts.md lists
# them. A count is compared with half less, because increase() extrapolates.

patterns:
  QUOTA: SubscriptionQuotaReached|RegionalQuotaReached
  STOCK_OUT: SKUNotAvailable|ZoneNotSupported|.*AllocationFailure
  # What only a pod's or a pool's owner can mend.
  CONFIGURATION: NoCompatibleInstanceTypes|LimitsExceeded|NodeClassNotReady|InstanceTypeResolutionFailed|PodNotBinding|DaemonDoesNotFit

# `total` and `bad` are counters; the events in a window are their sums.
slos:
  - slo: node_ready
    alert: WindlassNodeReadyBudgetBurn
    target: 0.99
    bad_event: nodes were not Ready in time
    total: windlass_slo_events_total{slo="node_ready"}
    bad: windlass_slo_events_total{slo="node_ready",verdict!="in_time"}
  - slo: provisioning_success
    alert: WindlassProvisioningBudgetBurn
    target: 0.99
    bad_event: launches failed
    total: windlass_operations_total{operation="provision",state!="cancelled",reason!~"$QUOTA|$STOCK_OUT"}
    bad: windlass_operations_total{operation="provision",state="failed",reason!~"$QUOTA|$STOCK_OUT"}
  - slo: node_deleted
    alert: WindlassDeletionBudgetBurn
    target: 0.99
    bad_event: nodes were not removed in time
    total: windlass_slo_events_total{slo="node_deleted"}
    bad: windlass_slo_events_total{slo="node_deleted",verdict!="in_time"}

# For a 30-day budget. An alert needs both windows above factor * (1 - target).
burn_rates:
  - {severity: critical, long: 1h, short: 5m, factor: 14.4, for: 2m}
  - {severity: critical, long: 6h, short: 30m, factor: 6, for: 15m}
  - {severity: warning, long: 1d, short: 2h, factor: 3, for: 1h}
  - {severity: warning, long: 3d, short: 6h, factor: 1, for: 3h}

groups:
  silence:
    - alert: WindlassDown
      severity: critical
      for: 5m
      expr: max by (cluster) (up) == 0 or absent(up)
      summary: No windlass replica can be scraped.
      description: Nodes may be neither launched nor removed, and every other windlass alert is blind.
      dashboard: controller
    - alert: WindlassNoLeader
      severity: critical
      for: 5m
      expr: max by (cluster) (windlass_leader) == 0
      summary: No windlass replica holds the lease.
      description: The replicas run but none acts. Another provisioner may hold the lease.
      dashboard: controller
    - alert: WindlassRivalProvisioner
      severity: critical
      for: 5m
      # windlass tries again now and then when it cannot see Karpenter's pod.
      expr: max by (cluster) (max_over_time(windlass_rival_provisioner[2m])) > 0
      summary: A Karpenter runs beside windlass.
      description: windlass launches and removes no node until that Karpenter stops.
      dashboard: controller
    - alert: WindlassSyncStale
      severity: critical
      for: 5m
      thresholds: {age: 30m}
      # A new leader has read nothing yet, so its clock starts when it took over.
      expr: |-
        (
          time() - max by (cluster, source) (windlass_last_sync_timestamp_seconds{source=~"kubernetes|machines"}) > seconds(<age>)
          and on (cluster) time() - max by (cluster) (windlass_leader_since_timestamp_seconds) > seconds(10m)
        )
          unless on (cluster) max by (cluster) (windlass_machines_enabled) == 0
          unless on (cluster) max by (cluster) (windlass_rival_provisioner) == 1
      summary: The leader's view is out of date.
      description: The leader has not read {{ $labels.source }} in full for over <age>.
      dashboard: controller

  stuck:
    - alert: WindlassProvisioningStuck
      severity: critical
      thresholds: {age: 15m}
      expr: |-
        time() - min by (cluster, reason) (
          windlass_oldest_pending_timestamp_seconds{operation=~"schedule|provision",reason!~"$CONFIGURATION"} > 0
        ) > seconds(<age>)
      summary: A node was asked for over <age> ago and is not Ready.
      description: The oldest request has waited {{ $value | humanizeDuration }}. Its reason is {{ $labels.reason }}.
      dashboard: lifecycle
    - alert: WindlassDeletionStuck
      severity: warning
      thresholds: {age: 1h}
      expr: |-
        time() - min by (cluster, reason) (
          windlass_oldest_pending_timestamp_seconds{operation="delete"} > 0
        ) > seconds(<age>)
      summary: A node has been going for over <age>.
      description: The oldest removal has waited {{ $value | humanizeDuration }}. Its reason is {{ $labels.reason }}.
      dashboard: lifecycle
    - alert: WindlassPodsUnschedulable
      severity: warning
      thresholds: {age: 30m}
      expr: |-
        time() - min by (cluster, reason) (
          windlass_oldest_pending_timestamp_seconds{operation=~"schedule|provision",reason=~"$CONFIGURATION"} > 0
        ) > seconds(<age>)
      summary: Pods wait for something that no new node would give them.
      description: The oldest has waited {{ $value | humanizeDuration }}. Its reason is {{ $labels.reason }}.
      dashboard: capacity

  causes:
    - alert: WindlassAzureThrottling
      severity: warning
      for: 5m
      thresholds: {calls: 3}
      expr: sum by (cluster, subscription, bucket) (increase(windlass_azure_throttled_total[15m])) > <calls> - 0.5
      summary: Azure keeps answering 429.
      description: >-
        {{ $value | printf "%.0f" }} calls in 15 minutes were throttled on bucket {{ $labels.bucket }}
        of subscription {{ $labels.subscription }}. Another client probably shares it.
      dashboard: azure
    - alert: WindlassCredentialsFailing
      severity: warning
      for: 5m
      expr: max by (cluster, reason) (windlass_azure_access_failing) > 0
      summary: Azure does not accept windlass's identity.
      description: Calls fail with {{ $labels.reason }}. Run `windlass doctor`.
      dashboard: azure
    - alert: WindlassQuotaNearlySpent
      severity: warning
      for: 15m
      thresholds: {headroom: 0.1}
      expr: |-
        max by (cluster, quota) (windlass_quota_headroom_cores)
          / max by (cluster, quota) (windlass_quota_limit_cores > 0) < <headroom>
      summary: A vCPU quota is nearly spent.
      description: "{{ $value | humanizePercentage }} of {{ $labels.quota }} is left."
      dashboard: capacity
    - alert: WindlassCeilingNear
      severity: warning
      for: 5m
      thresholds: {headroom: 0.1}
      expr: |-
        min by (cluster, ceiling, name) (windlass_ceiling_headroom_nodes)
          / clamp_min(max by (cluster, ceiling, name) (windlass_ceiling_limit_nodes), 1) < <headroom>
      summary: The cluster is running out of room for nodes.
      description: "{{ $value | humanizePercentage }} of {{ $labels.ceiling }} {{ $labels.name }} is left."
      dashboard: capacity
    - alert: WindlassQuotaExhausted
      severity: warning
      for: 5m
      thresholds: {failures: 1}
      expr: |-
        sum by (cluster, reason) (increase(windlass_operations_total{state="failed",reason=~"$QUOTA"}[30m])) > <failures> - 0.5
          or max by (cluster, reason) (windlass_pending_operations{reason=~"$QUOTA"}) > 0
      summary: Nodes cannot be launched for lack of quota.
      description: Launches fail or pods wait with {{ $labels.reason }}.
      dashboard: capacity
    - alert: WindlassStockOut
      severity: warning
      for: 5m
      thresholds: {failures: 10}
      # A few refusals that windlass routes around are routine.
      expr: |-
        sum by (cluster, reason) (increase(windlass_operations_total{state="failed",reason=~"$STOCK_OUT"}[30m])) > <failures> - 0.5
          or max by (cluster, reason) (windlass_pending_operations{reason=~"$STOCK_OUT"}) > 0
      summary: Azure has none of the sizes that a pool allows.
      description: Launches fail or pods wait with {{ $labels.reason }}.
      dashboard: capacity
    - alert: WindlassBootsOverdue
      severity: warning
      for: 1m
      thresholds: {age: 4m, factor: 2}
      # Recorded boots took 83 to 123 s. A pool that always takes longer, as with GPU drivers, is
      # judged by its own mean.
      expr: |-
        time() - min by (cluster, pool, reason) (windlass_oldest_boot_timestamp_seconds > 0) > seconds(<age>)
          unless on (cluster, pool)
            time() - min by (cluster, pool) (windlass_oldest_boot_timestamp_seconds > 0)
              < <factor> * sum by (cluster, pool) (increase(windlass_phase_duration_seconds_sum{phase=~"registration|initialization"}[7d]))
                / sum by (cluster, pool) (increase(windlass_phase_duration_seconds_count{phase="initialization"}[7d]) > 0)
      summary: A pool's new machines are late to become usable nodes.
      description: A machine of pool {{ $labels.pool }} has been booting for {{ $value | humanizeDuration }}. It waits with {{ $labels.reason }}.
      dashboard: lifecycle
    - alert: WindlassNodesNotJoining
      severity: warning
      for: 1m
      thresholds: {failures: 1}
      expr: |-
        sum by (cluster, pool, reason) (
          increase(windlass_operations_total{state="failed",reason=~"RegistrationTimeout|InitializationTimeout"}[30m])
        ) > <failures> - 0.5
      summary: Azure makes machines that never become usable nodes.
      description: Launches in pool {{ $labels.pool }} end in {{ $labels.reason }}.
      dashboard: lifecycle
    - alert: WindlassPoolBackingOff
      severity: warning
      for: 5m
      # Not by reason: a pool whose probes fail in different ways is still backing off.
      expr: max by (cluster, pool) (windlass_pool_backing_off) > 0
      summary: A pool's new nodes keep failing.
      description: Pool {{ $labels.pool }} launches one machine at a time, ever less often. Its LaunchesPossible condition says why.
      dashboard: lifecycle
    - alert: WindlassLeakedMachines
      severity: warning
      for: 30m
      thresholds: {machines: 1}
      expr: max by (cluster) (windlass_orphaned_machines) >= <machines>
      summary: Machines that no claim owns are being paid for.
      description: "{{ $value }} orphaned machines are not being collected."
      dashboard: capacity
    - alert: WindlassClaimsLost
      severity: critical
      for: 1m
      expr: max by (cluster) (windlass_unclaimed_nodes) > 0 or max by (cluster) (windlass_missing_crds) > 0
      summary: Working nodes have lost their claims, or a CRD is gone.
      description: The nodes keep running, but nothing manages them until the CRDs and claims are back.
      dashboard: capacity
    - alert: WindlassWritesRefused
      severity: warning
      for: 1m
      thresholds: {writes: 1}
      expr: sum by (cluster) (increase(windlass_writes_refused_total[30m])) > <writes> - 0.5
      summary: Kubernetes refuses windlass's writes.
      description: The WriteRefused events have the policy's own words. Run `windlass doctor`.
      dashboard: controller
    - alert: WindlassReconcileErrors
      severity: warning
      for: 15m
      thresholds: {ratio: 0.25, errors: 3}
      expr: |-
        sum by (cluster, controller) (increase(windlass_reconciles_total{result="error"}[15m]))
          / sum by (cluster, controller) (increase(windlass_reconciles_total[15m])) > <ratio>
          and sum by (cluster, controller) (increase(windlass_reconciles_total{result="error"}[15m])) > <errors> - 0.5
      summary: A controller keeps failing.
      description: "{{ $value | humanizePercentage }} of the {{ $labels.controller }} controller's passes fail."
      dashboard: controller

  pools:
    - alert: WindlassAgentPoolNotReady
      severity: warning
      for: 15m
      thresholds: {age: 45m}
      # An upgrade replaces nodes one by one, and can rightly take hours.
      expr: |-
        max by (cluster, agent_pool, reason) (windlass_agent_pool_state{state="stalled"}) > 0
          or max by (cluster, agent_pool, reason) (windlass_agent_pool_state{state="reconciling",reason!="Upgrading"}) > 0
          and on (cluster, agent_pool) time() - (windlass_agent_pool_unready_since_timestamp_seconds > 0) > seconds(<age>)
      summary: An AgentPool is not as its spec says.
      description: "{{ $labels.agent_pool }} is held by {{ $labels.reason }}."
      dashboard: pools
    - alert: WindlassNodeGroupNotOffered
      severity: warning
      for: 15m
      expr: max by (cluster, group) (windlass_autoscaler_group_offered) == 0
      summary: cluster-autoscaler cannot use one of its node groups.
      description: "{{ $labels.group }} is configured but not offered. `windlass status` says why."
      dashboard: pools
    - alert: WindlassNodeGroupStuck
      severity: critical
      for: 1m
      thresholds: {age: 20m}
      expr: time() - max by (cluster, group) (windlass_autoscaler_pending_timestamp_seconds > 0) > seconds(<age>)
      summary: What cluster-autoscaler asked for is not happening.
      description: No request on {{ $labels.group }} has been fulfilled for {{ $value | humanizeDuration }}.
      dashboard: pools

  disruption:
    - alert: WindlassChurn
      severity: warning
      for: 15m
      thresholds: {moves: 10, failures: 3}
      expr: |-
        sum by (cluster, pool) (increase(windlass_disruption_moves_total{reason="Underutilized",outcome="done"}[6h]))
          > clamp_min(max by (cluster, pool) (windlass_pool_desired_nodes), <moves>)
        or sum by (cluster, pool) (increase(windlass_disruption_moves_total{reason!="Empty",outcome=~"undone|not_delivered"}[6h])) > <failures> - 0.5
      summary: A pool keeps moving pods without settling.
      description: Pool {{ $labels.pool }} has had many moves in six hours, or moves that fail.
      dashboard: disruption
    - alert: WindlassDriftBlocked
      severity: warning
      for: 15m
      thresholds: {age: 1d}
      expr: |-
        (
          time() - max by (cluster, pool) (windlass_oldest_drift_timestamp_seconds > 0) > seconds(<age>)
          unless sum by (cluster, pool) (increase(windlass_disruption_moves_total{reason="Drifted",outcome="done"}[6h])) > 0
        )
        or (
          time() - max by (cluster, pool) (windlass_oldest_expiry_timestamp_seconds > 0) > seconds(<age>)
          unless sum by (cluster, pool) (increase(windlass_disruption_moves_total{reason="Expired",outcome="done"}[6h])) > 0
        )
        or max by (cluster, pool) (windlass_nodes_held{hold="ReplacementsDrift"}) > 0
      summary: Drifted or expired nodes are not being replaced.
      description: Something holds the drifted or expired nodes of pool {{ $labels.pool }}; `windlass explain` names it.
      dashboard: disruption
    - alert: WindlassLaunchesSuspended
      severity: warning
      for: 15m
      expr: max by (cluster) (windlass_launches_suspended) > 0
      summary: windlass may launch no node.
      description: Pods get no new nodes, and drift, expiry and repair are suspended.
      dashboard: disruption
