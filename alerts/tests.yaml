# Run by `promtool test rules`. Samples are a minute apart unless a case says otherwise, and
# "0+2x60" counts up by two, sixty times. Most cases list every alert that fires, so they also show
# that the others stay quiet.
rule_files: [prometheus.yaml]
evaluation_interval: 1m

tests:
  - name: an idle cluster burns nothing
    interval: 1m
    input_series:
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="in_time"}'
        values: 0x90
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="late"}'
        values: 0x90
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="succeeded"}'
        values: 0x90
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="CreateInstanceFailed"}'
        values: 0x90
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="in_time"}'
        values: 0x90
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="late"}'
        values: 0x90
    promql_expr_test:
      - expr: &firing count by (alertname, severity, long, reason) (ALERTS{alertstate="firing",alertname!="WindlassDown"})
        eval_time: 90m
        exp_samples: []

  - name: one failure in four is too few to page
    interval: 1m
    input_series:
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="in_time"}'
        values: 0 1 2 3x60
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="late"}'
        values: 0x5 1x60
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="succeeded"}'
        values: 0 1 2 3x60
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="CreateInstanceFailed"}'
        values: 0x5 1x60
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="in_time"}'
        values: 0 1 2 3x60
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="late"}'
        values: 0x5 1x60
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 60m, exp_samples: []}

  - name: a fast burn pages, and stops once the short window is clean
    interval: 1m
    input_series:
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="in_time"}'
        values: 0+10x120
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="late"}'
        values: 0+5x10 50x110
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="succeeded"}'
        values: 0+10x120
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="CreateInstanceFailed"}'
        values: 0+5x10 50x110
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="in_time"}'
        values: 0+10x120
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="late"}'
        values: 0+5x10 50x110
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="WindlassNodeReadyBudgetBurn",severity="critical",long="1h"}', value: 1}
          - {labels: '{alertname="WindlassProvisioningBudgetBurn",severity="critical",long="1h"}', value: 1}
          - {labels: '{alertname="WindlassDeletionBudgetBurn",severity="critical",long="1h"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="WindlassNodeReadyBudgetBurn",severity="critical",long="6h"}', value: 1}
          - {labels: '{alertname="WindlassProvisioningBudgetBurn",severity="critical",long="6h"}', value: 1}
          - {labels: '{alertname="WindlassDeletionBudgetBurn",severity="critical",long="6h"}', value: 1}
      - {expr: *firing, eval_time: 50m, exp_samples: []}

  - name: a slow burn is a ticket and never a page
    interval: 5m
    input_series:
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="in_time"}'
        values: 0+240x60
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="late"}'
        values: 0+10x60
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="succeeded"}'
        values: 0+240x60
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="CreateInstanceFailed"}'
        values: 0+10x60
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="in_time"}'
        values: 0+240x60
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="late"}'
        values: 0+10x60
    promql_expr_test:
      - {expr: *firing, eval_time: 50m, exp_samples: []}
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="WindlassNodeReadyBudgetBurn",severity="warning",long="1d"}', value: 1}
          - {labels: '{alertname="WindlassProvisioningBudgetBurn",severity="warning",long="1d"}', value: 1}
          - {labels: '{alertname="WindlassDeletionBudgetBurn",severity="warning",long="1d"}', value: 1}
      - expr: *firing
        eval_time: 4h
        exp_samples:
          - {labels: '{alertname="WindlassNodeReadyBudgetBurn",severity="warning",long="1d"}', value: 1}
          - {labels: '{alertname="WindlassNodeReadyBudgetBurn",severity="warning",long="3d"}', value: 1}
          - {labels: '{alertname="WindlassProvisioningBudgetBurn",severity="warning",long="1d"}', value: 1}
          - {labels: '{alertname="WindlassProvisioningBudgetBurn",severity="warning",long="3d"}', value: 1}
          - {labels: '{alertname="WindlassDeletionBudgetBurn",severity="warning",long="1d"}', value: 1}
          - {labels: '{alertname="WindlassDeletionBudgetBurn",severity="warning",long="3d"}', value: 1}

  - name: a counter reset is no burn
    interval: 1m
    input_series:
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="in_time"}'
        values: 1000+10x20 0+10x40
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="late"}'
        values: 50x20 0x40
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="succeeded"}'
        values: 1000+10x20 0+10x40
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="CreateInstanceFailed"}'
        values: 50x20 0x40
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="in_time"}'
        values: 1000+10x20 0+10x40
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="late"}'
        values: 50x20 0x40
    promql_expr_test:
      - {expr: *firing, eval_time: 25m, exp_samples: []}
      - {expr: *firing, eval_time: 60m, exp_samples: []}

  - name: a burn goes on through a counter reset
    interval: 1m
    input_series:
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="in_time"}'
        values: 0+10x10 0+10x10
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="late"}'
        values: 0+5x10 0+5x10
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="succeeded"}'
        values: 0+10x10 0+10x10
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="CreateInstanceFailed"}'
        values: 0+5x10 0+5x10
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="in_time"}'
        values: 0+10x10 0+10x10
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="late"}'
        values: 0+5x10 0+5x10
    promql_expr_test:
      - expr: *firing
        eval_time: 13m
        exp_samples:
          - {labels: '{alertname="WindlassNodeReadyBudgetBurn",severity="critical",long="1h"}', value: 1}
          - {labels: '{alertname="WindlassProvisioningBudgetBurn",severity="critical",long="1h"}', value: 1}
          - {labels: '{alertname="WindlassDeletionBudgetBurn",severity="critical",long="1h"}', value: 1}

  - name: stock-outs and quota errors spend no budget
    interval: 1m
    input_series:
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="succeeded"}'
        values: 0+1x20
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="ZonalAllocationFailure"}'
        values: 0 2 4x18
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="RegionalQuotaReached"}'
        values: 0 2 4x18
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="WindlassQuotaExhausted",severity="warning",reason="RegionalQuotaReached"}', value: 1}

  - name: a total stall completes nothing, and pages until it ends
    interval: 1m
    input_series:
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="in_time"}'
        values: 5x100
      - series: 'windlass_slo_events_total{job="windlass",slo="node_ready",verdict="late"}'
        values: 0x100
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="succeeded"}'
        values: 5x100
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="CreateInstanceFailed"}'
        values: 0x100
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="in_time"}'
        values: 5x100
      - series: 'windlass_slo_events_total{job="windlass",slo="node_deleted",verdict="late"}'
        values: 0x100
      - series: 'windlass_oldest_pending_timestamp_seconds{job="windlass",operation="provision",reason="Throttled"}'
        values: 60x90 0x10
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - {labels: '{alertname="WindlassProvisioningStuck",severity="critical",reason="Throttled"}', value: 1}
      - expr: *firing
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="WindlassProvisioningStuck",severity="critical",reason="Throttled"}', value: 1}
      - {expr: *firing, eval_time: 92m, exp_samples: []}
    alert_rule_test:
      - eval_time: 21m
        alertname: WindlassProvisioningStuck
        exp_alerts:
          - exp_labels: {severity: critical, reason: Throttled}
            exp_annotations:
              summary: A node was asked for over 15m ago and is not Ready.
              description: The oldest request has waited 20m 0s. Its reason is Throttled.
              runbook_url: docs/runbooks/WindlassProvisioningStuck.md
              dashboard_url: /d/windlass-lifecycle

  - name: a pod that no pool allows is a ticket and not a page
    interval: 1m
    input_series:
      - series: 'windlass_oldest_pending_timestamp_seconds{job="windlass",operation="schedule",reason="LimitsExceeded"}'
        values: 60x40
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="WindlassPodsUnschedulable",severity="warning",reason="LimitsExceeded"}', value: 1}

  - name: a removal is reported while it is still stuck
    interval: 1m
    input_series:
      - series: 'windlass_oldest_pending_timestamp_seconds{job="windlass",operation="delete",reason="Draining"}'
        values: 60x70 0x5
    promql_expr_test:
      - {expr: *firing, eval_time: 55m, exp_samples: []}
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="WindlassDeletionStuck",severity="warning",reason="Draining"}', value: 1}
      - {expr: *firing, eval_time: 73m, exp_samples: []}

  - name: a stray 429 is quiet, and repeated ones are not
    interval: 1m
    input_series:
      - series: 'windlass_azure_throttled_total{job="windlass",subscription="s",bucket="aks_shared"}'
        values: 0 1x20 2+1x15 17x30
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="WindlassAzureThrottling",severity="warning"}', value: 1}
      - {expr: *firing, eval_time: 60m, exp_samples: []}

  - name: a refused credential outlasts a blip
    interval: 1m
    input_series:
      - series: 'windlass_azure_access_failing{job="windlass",reason="CredentialRejected"}'
        values: 0 1 1 0x5 1x10 0x5
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - expr: *firing
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="WindlassCredentialsFailing",severity="warning",reason="CredentialRejected"}', value: 1}
      - {expr: *firing, eval_time: 22m, exp_samples: []}

  - name: quota warns at a tenth, and a limit of zero divides nothing
    interval: 1m
    input_series:
      - series: 'windlass_quota_limit_cores{job="windlass",quota="cores"}'
        values: 100x60
      - series: 'windlass_quota_headroom_cores{job="windlass",quota="cores"}'
        values: 10x20 8x40
      - series: 'windlass_quota_limit_cores{job="windlass",quota="none"}'
        values: 0x60
      - series: 'windlass_quota_headroom_cores{job="windlass",quota="none"}'
        values: 0x60
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="WindlassQuotaNearlySpent",severity="warning"}', value: 1}

  - name: a ceiling warns while a tenth of it is still free
    interval: 1m
    input_series:
      - series: 'windlass_ceiling_limit_nodes{job="windlass",ceiling="pod_range",name="10.244.0.0/16"}'
        values: 256x40
      - series: 'windlass_ceiling_headroom_nodes{job="windlass",ceiling="pod_range",name="10.244.0.0/16"}'
        values: 26x10 25x10 100x20
      - series: 'windlass_ceiling_limit_nodes{job="windlass",ceiling="tier",name="Free"}'
        values: 1000x40
      - series: 'windlass_ceiling_headroom_nodes{job="windlass",ceiling="tier",name="Free"}'
        values: 769x40
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="WindlassCeilingNear",severity="warning"}', value: 1}
      - {expr: *firing, eval_time: 25m, exp_samples: []}

  - name: pods that wait name what Azure lacks
    interval: 1m
    input_series:
      - series: 'windlass_pending_operations{job="windlass",operation="schedule",reason="SubscriptionQuotaReached"}'
        values: 3x10 stale
      - series: 'windlass_pending_operations{job="windlass",operation="schedule",reason="SKUNotAvailable"}'
        values: 3x10 stale
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: []}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="WindlassQuotaExhausted",severity="warning",reason="SubscriptionQuotaReached"}', value: 1}
          - {labels: '{alertname="WindlassStockOut",severity="warning",reason="SKUNotAvailable"}', value: 1}
      - {expr: *firing, eval_time: 12m, exp_samples: []}

  - name: many refusals are a stock-out even when no pod waits
    interval: 1m
    input_series:
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="AllocationFailure"}'
        values: 0+2x20
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="WindlassStockOut",severity="warning",reason="AllocationFailure"}', value: 1}

  - name: one node that never joins is reported
    interval: 1m
    input_series:
      - series: 'windlass_operations_total{job="windlass",pool="a",operation="provision",state="failed",reason="RegistrationTimeout"}'
        values: 0x5 1x50
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="WindlassNodesNotJoining",severity="warning",reason="RegistrationTimeout"}', value: 1}
      - {expr: *firing, eval_time: 45m, exp_samples: []}

  - name: an overdue boot warns after five minutes, long before its timeout
    interval: 1m
    input_series:
      # Accepted at one minute. This pool has never had a node.
      - series: 'windlass_oldest_boot_timestamp_seconds{job="windlass",pool="new",reason="NodeNotFound"}'
        values: _ 60x14 stale
      - series: 'windlass_phase_duration_seconds_sum{job="windlass",pool="new",phase="registration"}'
        values: 0x20
      - series: 'windlass_phase_duration_seconds_count{job="windlass",pool="new",phase="initialization"}'
        values: 0x20
      # One boot after another, of two minutes each.
      - series: 'windlass_oldest_boot_timestamp_seconds{job="windlass",pool="busy",reason="NodeNotReady"}'
        values: 1 1 1+60x20
      - series: 'windlass_oldest_boot_timestamp_seconds{job="windlass",pool="idle"}'
        values: 0x20
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="WindlassBootsOverdue",severity="warning",reason="NodeNotFound"}', value: 1}
      - {expr: *firing, eval_time: 17m, exp_samples: []}

  - name: a pool whose boots take six minutes is given twelve
    interval: 1m
    input_series:
      - series: 'windlass_oldest_boot_timestamp_seconds{job="windlass",pool="gpu",reason="ResourceNotRegistered"}'
        values: _ 60x20
      - series: 'windlass_phase_duration_seconds_sum{job="windlass",pool="gpu",phase="registration"}'
        values: 0 240x20
      - series: 'windlass_phase_duration_seconds_sum{job="windlass",pool="gpu",phase="initialization"}'
        values: 0 480x20
      - series: 'windlass_phase_duration_seconds_count{job="windlass",pool="gpu",phase="initialization"}'
        values: 0 2x20
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="WindlassBootsOverdue",severity="warning",reason="ResourceNotRegistered"}', value: 1}

  - name: a pool that backs off for longer than one probe takes
    interval: 1m
    input_series:
      - series: 'windlass_pool_backing_off{job="windlass",pool="a",reason="EarlyNodeFailure"}'
        values: 1x3 0x10 1x10 0x10
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: []}
      - expr: *firing
        eval_time: 23m
        exp_samples:
          - {labels: '{alertname="WindlassPoolBackingOff",severity="warning"}', value: 1}
      - {expr: *firing, eval_time: 30m, exp_samples: []}

  - name: only orphans that stay are a leak
    interval: 1m
    input_series:
      - series: 'windlass_orphaned_machines{job="windlass"}'
        values: 2x10 0x10 1x40
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 55m
        exp_samples:
          - {labels: '{alertname="WindlassLeakedMachines",severity="warning"}', value: 1}

  - name: lost claims and a missing CRD page, and a restore in passing does not
    interval: 1m
    input_series:
      - series: 'windlass_unclaimed_nodes{job="windlass"}'
        values: 0 5 0x8 1x9 0x20
      - series: 'windlass_missing_crds{job="windlass"}'
        values: 0x29 1x10
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples: &lost
          - {labels: '{alertname="WindlassClaimsLost",severity="critical"}', value: 1}
      - {expr: *firing, eval_time: 25m, exp_samples: []}
      - {expr: *firing, eval_time: 35m, exp_samples: *lost}

  - name: one refused write is reported
    interval: 1m
    input_series:
      - series: 'windlass_writes_refused_total{job="windlass"}'
        values: 0x5 1x50
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="WindlassWritesRefused",severity="warning"}', value: 1}
      - {expr: *firing, eval_time: 45m, exp_samples: []}

  - name: a controller that mostly fails
    interval: 1m
    input_series:
      - series: 'windlass_reconciles_total{job="windlass",controller="nodeclaim",result="success"}'
        values: 0+20x60
      - series: 'windlass_reconciles_total{job="windlass",controller="nodeclaim",result="error"}'
        values: 0+1x20 40+20x40
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 55m
        exp_samples:
          - {labels: '{alertname="WindlassReconcileErrors",severity="warning"}', value: 1}

  - name: a change of leader is quiet, and no leader pages
    interval: 1m
    input_series:
      - series: 'windlass_leader{job="windlass",instance="a"}'
        values: 1x5 0x30
      - series: 'windlass_leader{job="windlass",instance="b"}'
        values: 0x7 1x10 0x20
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="WindlassNoLeader",severity="critical"}', value: 1}

  - name: a view that stops moving pages, but not a new leader that has yet to read
    interval: 1m
    input_series:
      - series: 'windlass_last_sync_timestamp_seconds{job="windlass",source="machines"}'
        values: _x40 0x8 3000x60
      - series: 'windlass_leader_since_timestamp_seconds{job="windlass"}'
        values: _x40 2400x70
    promql_expr_test:
      - {expr: *firing, eval_time: 48m, exp_samples: []}
      - {expr: *firing, eval_time: 75m, exp_samples: []}
      - expr: *firing
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="WindlassSyncStale",severity="critical"}', value: 1}

  - name: a Karpenter that stays pages by its own name, and one that writes once does not
    interval: 1m
    input_series:
      - series: 'windlass_rival_provisioner{job="windlass"}'
        values: 0 1 1 0x10 1x50
      - series: 'windlass_last_sync_timestamp_seconds{job="windlass",source="machines"}'
        values: 1x60
      - series: 'windlass_leader_since_timestamp_seconds{job="windlass"}'
        values: 1x60
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: []}
      - expr: *firing
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="WindlassRivalProvisioner",severity="critical"}', value: 1}

  - name: one replica down is quiet, and both down pages
    interval: 1m
    input_series:
      - series: 'up{job="windlass",instance="a"}'
        values: 0x30
      - series: 'up{job="windlass",instance="b"}'
        values: 1x15 0x15
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: []
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="WindlassDown",severity="critical"}', value: 1}

  - name: no target at all pages
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="WindlassDown",severity="critical"}', value: 1}

  - name: a stalled AgentPool alerts soon, a slow one later, and an upgrade never
    interval: 1m
    input_series:
      - series: 'windlass_agent_pool_state{job="windlass",agent_pool="a",state="stalled",reason="NotAdopted"}'
        values: 1x30 stale
      - series: 'windlass_agent_pool_state{job="windlass",agent_pool="b",state="reconciling",reason="Creating"}'
        values: 1x90
      - series: 'windlass_agent_pool_unready_since_timestamp_seconds{job="windlass",agent_pool="b"}'
        values: 1x90
      - series: 'windlass_agent_pool_state{job="windlass",agent_pool="c",state="reconciling",reason="Upgrading"}'
        values: 1x90
      - series: 'windlass_agent_pool_unready_since_timestamp_seconds{job="windlass",agent_pool="c"}'
        values: 1x90
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="WindlassAgentPoolNotReady",severity="warning",reason="NotAdopted"}', value: 1}
      - expr: *firing
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="WindlassAgentPoolNotReady",severity="warning",reason="Creating"}', value: 1}

  - name: a node group alerts once it has long been refused or has made no progress
    interval: 1m
    input_series:
      - series: 'windlass_autoscaler_group_offered{job="windlass",group="a"}'
        values: 0x5 1x5 0x50
      - series: 'windlass_autoscaler_pending_timestamp_seconds{job="windlass",group="b"}'
        values: 0x5 300x9 900x45
    promql_expr_test:
      - {expr: *firing, eval_time: 24m, exp_samples: []}
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="WindlassNodeGroupNotOffered",severity="warning"}', value: 1}
          - {labels: '{alertname="WindlassNodeGroupStuck",severity="critical"}', value: 1}

  - name: with machines off, their view cannot go stale
    interval: 1m
    input_series:
      - series: 'windlass_last_sync_timestamp_seconds{job="windlass",source="machines"}'
        values: 0x90
      - series: 'windlass_leader_since_timestamp_seconds{job="windlass"}'
        values: 1x90
      - series: 'windlass_machines_enabled{job="windlass"}'
        values: 0x90
    promql_expr_test:
      - {expr: *firing, eval_time: 90m, exp_samples: []}

  - name: more moves than nodes, or moves that fail
    interval: 1m
    input_series:
      - series: 'windlass_disruption_moves_total{job="windlass",pool="a",reason="Underutilized",outcome="done"}'
        values: 0+1x120
      - series: 'windlass_pool_desired_nodes{job="windlass",pool="a"}'
        values: 40x120
      - series: 'windlass_disruption_moves_total{job="windlass",pool="b",reason="Drifted",outcome="undone"}'
        values: 0x10 1x70 4x40
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="WindlassChurn",severity="warning"}', value: 1}
      - expr: *firing
        eval_time: 115m
        exp_samples:
          - {labels: '{alertname="WindlassChurn",severity="warning"}', value: 2}

  - name: drift that stands still for a day, beside a long roll that moves
    interval: 2m
    input_series:
      - series: 'windlass_oldest_drift_timestamp_seconds{job="windlass",pool="stuck"}'
        values: 60x760
      - series: 'windlass_oldest_drift_timestamp_seconds{job="windlass",pool="rolling"}'
        values: 60x760
      - series: 'windlass_disruption_moves_total{job="windlass",pool="rolling",reason="Drifted",outcome="done"}'
        values: 0+1x760
      - series: 'windlass_oldest_drift_timestamp_seconds{job="windlass",pool="current"}'
        values: 0x760
    promql_expr_test:
      - {expr: *firing, eval_time: 23h, exp_samples: []}
      - expr: *firing
        eval_time: 25h
        exp_samples:
          - {labels: '{alertname="WindlassDriftBlocked",severity="warning"}', value: 1}

  - name: a node that is a day past its age
    interval: 2m
    input_series:
      - series: 'windlass_oldest_expiry_timestamp_seconds{job="windlass",pool="stuck"}'
        values: 60x760
      - series: 'windlass_oldest_expiry_timestamp_seconds{job="windlass",pool="current"}'
        values: 0x760
    promql_expr_test:
      - {expr: *firing, eval_time: 23h, exp_samples: []}
      - expr: *firing
        eval_time: 25h
        exp_samples:
          - {labels: '{alertname="WindlassDriftBlocked",severity="warning"}', value: 1}

  - name: replacements that drift, and a mode that launches nothing
    interval: 1m
    input_series:
      - series: 'windlass_nodes_held{job="windlass",pool="a",hold="ReplacementsDrift"}'
        values: 0x20 3x30
      - series: 'windlass_launches_suspended{job="windlass"}'
        values: 0x20 1x30
    promql_expr_test:
      - {expr: *firing, eval_time: 30m, exp_samples: []}
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="WindlassDriftBlocked",severity="warning"}', value: 1}
          - {labels: '{alertname="WindlassLaunchesSuspended",severity="warning"}', value: 1}
