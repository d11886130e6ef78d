# Generated from alerts/source.yaml by `make generate`.
groups:
- name: windlass-slo-node-ready
  rules:
  - record: slo:windlass_errors:ratio_rate5m
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[5m]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[5m]))
    labels:
      slo: node_ready
  - record: slo:windlass_errors:ratio_rate30m
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[30m]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[30m]))
    labels:
      slo: node_ready
  - record: slo:windlass_errors:ratio_rate1h
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[1h]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[1h]))
    labels:
      slo: node_ready
  - record: slo:windlass_errors:ratio_rate2h
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[2h]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[2h]))
    labels:
      slo: node_ready
  - record: slo:windlass_errors:ratio_rate6h
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[6h]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[6h]))
    labels:
      slo: node_ready
  - record: slo:windlass_errors:ratio_rate1d
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[1d]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[1d]))
    labels:
      slo: node_ready
  - record: slo:windlass_errors:ratio_rate3d
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[3d]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[3d]))
    labels:
      slo: node_ready
  - record: slo:windlass_errors:ratio_rate30d
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[30d]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[30d]))
    labels:
      slo: node_ready
  - record: slo:windlass_bad_events:increase1h
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[1h]))
    labels:
      slo: node_ready
  - record: slo:windlass_bad_events:increase6h
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[6h]))
    labels:
      slo: node_ready
  - record: slo:windlass_bad_events:increase1d
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[1d]))
    labels:
      slo: node_ready
  - record: slo:windlass_bad_events:increase3d
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[3d]))
    labels:
      slo: node_ready
  - record: slo:windlass_bad_events:increase30d
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready",verdict!="in_time"}[30d]))
    labels:
      slo: node_ready
  - record: slo:windlass_events:increase30d
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[30d]))
    labels:
      slo: node_ready
  - record: slo:windlass_error_budget:ratio
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_ready"}[5m])) * 0 + (1 - 0.99)
    labels:
      slo: node_ready
  - alert: WindlassNodeReadyBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate1h{slo="node_ready"} > 14.4 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate5m{slo="node_ready"} > 14.4 * (1 - 0.99)
        and slo:windlass_bad_events:increase1h{slo="node_ready"} > 3 - 0.5
    for: 2m
    labels:
      severity: critical
      long: 1h
      short: 5m
    annotations:
      summary: The error budget of node_ready is burning.
      description: In the last 1h, {{ $value | humanizePercentage }} of nodes were not Ready in time. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassNodeReadyBudgetBurn.md
      dashboard_url: /d/windlass-overview
  - alert: WindlassNodeReadyBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate6h{slo="node_ready"} > 6 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate30m{slo="node_ready"} > 6 * (1 - 0.99)
        and slo:windlass_bad_events:increase6h{slo="node_ready"} > 3 - 0.5
    for: 15m
    labels:
      severity: critical
      long: 6h
      short: 30m
    annotations:
      summary: The error budget of node_ready is burning.
      description: In the last 6h, {{ $value | humanizePercentage }} of nodes were not Ready in time. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassNodeReadyBudgetBurn.md
      dashboard_url: /d/windlass-overview
  - alert: WindlassNodeReadyBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate1d{slo="node_ready"} > 3 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate2h{slo="node_ready"} > 3 * (1 - 0.99)
        and slo:windlass_bad_events:increase1d{slo="node_ready"} > 3 - 0.5
    for: 1h
    labels:
      severity: warning
      long: 1d
      short: 2h
    annotations:
      summary: The error budget of node_ready is burning.
      description: In the last 1d, {{ $value | humanizePercentage }} of nodes were not Ready in time. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassNodeReadyBudgetBurn.md
      dashboard_url: /d/windlass-overview
  - alert: WindlassNodeReadyBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate3d{slo="node_ready"} > 1 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate6h{slo="node_ready"} > 1 * (1 - 0.99)
        and slo:windlass_bad_events:increase3d{slo="node_ready"} > 3 - 0.5
    for: 3h
    labels:
      severity: warning
      long: 3d
      short: 6h
    annotations:
      summary: The error budget of node_ready is burning.
      description: In the last 3d, {{ $value | humanizePercentage }} of nodes were not Ready in time. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassNodeReadyBudgetBurn.md
      dashboard_url: /d/windlass-overview
- name: windlass-slo-provisioning-success
  rules:
  - record: slo:windlass_errors:ratio_rate5m
    expr: |-
      sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[5m]))
        / sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[5m]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_errors:ratio_rate30m
    expr: |-
      sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[30m]))
        / sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[30m]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_errors:ratio_rate1h
    expr: |-
      sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[1h]))
        / sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[1h]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_errors:ratio_rate2h
    expr: |-
      sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[2h]))
        / sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[2h]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_errors:ratio_rate6h
    expr: |-
      sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[6h]))
        / sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[6h]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_errors:ratio_rate1d
    expr: |-
      sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[1d]))
        / sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[1d]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_errors:ratio_rate3d
    expr: |-
      sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[3d]))
        / sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[3d]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_errors:ratio_rate30d
    expr: |-
      sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[30d]))
        / sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[30d]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_bad_events:increase1h
    expr: sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[1h]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_bad_events:increase6h
    expr: sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[6h]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_bad_events:increase1d
    expr: sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[1d]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_bad_events:increase3d
    expr: sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[3d]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_bad_events:increase30d
    expr: sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state="failed",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[30d]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_events:increase30d
    expr: sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[30d]))
    labels:
      slo: provisioning_success
  - record: slo:windlass_error_budget:ratio
    expr: sum by (cluster) (increase(windlass_operations_total{job="windlass",operation="provision",state!="cancelled",reason!~"SubscriptionQuotaReached|RegionalQuotaReached|SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[5m])) * 0 + (1 - 0.99)
    labels:
      slo: provisioning_success
  - alert: WindlassProvisioningBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate1h{slo="provisioning_success"} > 14.4 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate5m{slo="provisioning_success"} > 14.4 * (1 - 0.99)
        and slo:windlass_bad_events:increase1h{slo="provisioning_success"} > 3 - 0.5
    for: 2m
    labels:
      severity: critical
      long: 1h
      short: 5m
    annotations:
      summary: The error budget of provisioning_success is burning.
      description: In the last 1h, {{ $value | humanizePercentage }} of launches failed. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassProvisioningBudgetBurn.md
      dashboard_url: /d/windlass-overview
  - alert: WindlassProvisioningBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate6h{slo="provisioning_success"} > 6 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate30m{slo="provisioning_success"} > 6 * (1 - 0.99)
        and slo:windlass_bad_events:increase6h{slo="provisioning_success"} > 3 - 0.5
    for: 15m
    labels:
      severity: critical
      long: 6h
      short: 30m
    annotations:
      summary: The error budget of provisioning_success is burning.
      description: In the last 6h, {{ $value | humanizePercentage }} of launches failed. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassProvisioningBudgetBurn.md
      dashboard_url: /d/windlass-overview
  - alert: WindlassProvisioningBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate1d{slo="provisioning_success"} > 3 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate2h{slo="provisioning_success"} > 3 * (1 - 0.99)
        and slo:windlass_bad_events:increase1d{slo="provisioning_success"} > 3 - 0.5
    for: 1h
    labels:
      severity: warning
      long: 1d
      short: 2h
    annotations:
      summary: The error budget of provisioning_success is burning.
      description: In the last 1d, {{ $value | humanizePercentage }} of launches failed. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassProvisioningBudgetBurn.md
      dashboard_url: /d/windlass-overview
  - alert: WindlassProvisioningBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate3d{slo="provisioning_success"} > 1 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate6h{slo="provisioning_success"} > 1 * (1 - 0.99)
        and slo:windlass_bad_events:increase3d{slo="provisioning_success"} > 3 - 0.5
    for: 3h
    labels:
      severity: warning
      long: 3d
      short: 6h
    annotations:
      summary: The error budget of provisioning_success is burning.
      description: In the last 3d, {{ $value | humanizePercentage }} of launches failed. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassProvisioningBudgetBurn.md
      dashboard_url: /d/windlass-overview
- name: windlass-slo-node-deleted
  rules:
  - record: slo:windlass_errors:ratio_rate5m
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[5m]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[5m]))
    labels:
      slo: node_deleted
  - record: slo:windlass_errors:ratio_rate30m
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[30m]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[30m]))
    labels:
      slo: node_deleted
  - record: slo:windlass_errors:ratio_rate1h
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[1h]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[1h]))
    labels:
      slo: node_deleted
  - record: slo:windlass_errors:ratio_rate2h
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[2h]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[2h]))
    labels:
      slo: node_deleted
  - record: slo:windlass_errors:ratio_rate6h
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[6h]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[6h]))
    labels:
      slo: node_deleted
  - record: slo:windlass_errors:ratio_rate1d
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[1d]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[1d]))
    labels:
      slo: node_deleted
  - record: slo:windlass_errors:ratio_rate3d
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[3d]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[3d]))
    labels:
      slo: node_deleted
  - record: slo:windlass_errors:ratio_rate30d
    expr: |-
      sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[30d]))
        / sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[30d]))
    labels:
      slo: node_deleted
  - record: slo:windlass_bad_events:increase1h
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[1h]))
    labels:
      slo: node_deleted
  - record: slo:windlass_bad_events:increase6h
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[6h]))
    labels:
      slo: node_deleted
  - record: slo:windlass_bad_events:increase1d
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[1d]))
    labels:
      slo: node_deleted
  - record: slo:windlass_bad_events:increase3d
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[3d]))
    labels:
      slo: node_deleted
  - record: slo:windlass_bad_events:increase30d
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted",verdict!="in_time"}[30d]))
    labels:
      slo: node_deleted
  - record: slo:windlass_events:increase30d
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[30d]))
    labels:
      slo: node_deleted
  - record: slo:windlass_error_budget:ratio
    expr: sum by (cluster) (increase(windlass_slo_events_total{job="windlass",slo="node_deleted"}[5m])) * 0 + (1 - 0.99)
    labels:
      slo: node_deleted
  - alert: WindlassDeletionBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate1h{slo="node_deleted"} > 14.4 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate5m{slo="node_deleted"} > 14.4 * (1 - 0.99)
        and slo:windlass_bad_events:increase1h{slo="node_deleted"} > 3 - 0.5
    for: 2m
    labels:
      severity: critical
      long: 1h
      short: 5m
    annotations:
      summary: The error budget of node_deleted is burning.
      description: In the last 1h, {{ $value | humanizePercentage }} of nodes were not removed in time. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassDeletionBudgetBurn.md
      dashboard_url: /d/windlass-overview
  - alert: WindlassDeletionBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate6h{slo="node_deleted"} > 6 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate30m{slo="node_deleted"} > 6 * (1 - 0.99)
        and slo:windlass_bad_events:increase6h{slo="node_deleted"} > 3 - 0.5
    for: 15m
    labels:
      severity: critical
      long: 6h
      short: 30m
    annotations:
      summary: The error budget of node_deleted is burning.
      description: In the last 6h, {{ $value | humanizePercentage }} of nodes were not removed in time. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassDeletionBudgetBurn.md
      dashboard_url: /d/windlass-overview
  - alert: WindlassDeletionBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate1d{slo="node_deleted"} > 3 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate2h{slo="node_deleted"} > 3 * (1 - 0.99)
        and slo:windlass_bad_events:increase1d{slo="node_deleted"} > 3 - 0.5
    for: 1h
    labels:
      severity: warning
      long: 1d
      short: 2h
    annotations:
      summary: The error budget of node_deleted is burning.
      description: In the last 1d, {{ $value | humanizePercentage }} of nodes were not removed in time. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassDeletionBudgetBurn.md
      dashboard_url: /d/windlass-overview
  - alert: WindlassDeletionBudgetBurn
    expr: |-
      slo:windlass_errors:ratio_rate3d{slo="node_deleted"} > 1 * (1 - 0.99)
        and slo:windlass_errors:ratio_rate6h{slo="node_deleted"} > 1 * (1 - 0.99)
        and slo:windlass_bad_events:increase3d{slo="node_deleted"} > 3 - 0.5
    for: 3h
    labels:
      severity: warning
      long: 3d
      short: 6h
    annotations:
      summary: The error budget of node_deleted is burning.
      description: In the last 3d, {{ $value | humanizePercentage }} of nodes were not removed in time. The objective is 0.99.
      runbook_url: docs/runbooks/WindlassDeletionBudgetBurn.md
      dashboard_url: /d/windlass-overview
- name: windlass-silence
  rules:
  - alert: WindlassDown
    expr: max by (cluster) (up{job="windlass"}) == 0 or absent(up{job="windlass"})
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: No windlass replica can be scraped.
      description: Nodes may be neither launched nor removed, and every other windlass alert is blind.
      runbook_url: docs/runbooks/WindlassDown.md
      dashboard_url: /d/windlass-controller
  - alert: WindlassNoLeader
    expr: max by (cluster) (windlass_leader{job="windlass"}) == 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: No windlass replica holds the lease.
      description: The replicas run but none acts. Another provisioner may hold the lease.
      runbook_url: docs/runbooks/WindlassNoLeader.md
      dashboard_url: /d/windlass-controller
  - alert: WindlassRivalProvisioner
    expr: max by (cluster) (max_over_time(windlass_rival_provisioner{job="windlass"}[2m])) > 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: A Karpenter runs beside windlass.
      description: windlass launches and removes no node until that Karpenter stops.
      runbook_url: docs/runbooks/WindlassRivalProvisioner.md
      dashboard_url: /d/windlass-controller
  - alert: WindlassSyncStale
    expr: |-
      (
        time() - max by (cluster, source) (windlass_last_sync_timestamp_seconds{job="windlass",source=~"kubernetes|machines"}) > 1800
        and on (cluster) time() - max by (cluster) (windlass_leader_since_timestamp_seconds{job="windlass"}) > 600
      )
        unless on (cluster) max by (cluster) (windlass_machines_enabled{job="windlass"}) == 0
        unless on (cluster) max by (cluster) (windlass_rival_provisioner{job="windlass"}) == 1
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: The leader's view is out of date.
      description: The leader has not read {{ $labels.source }} in full for over 30m.
      runbook_url: docs/runbooks/WindlassSyncStale.md
      dashboard_url: /d/windlass-controller
- name: windlass-stuck
  rules:
  - alert: WindlassProvisioningStuck
    expr: |-
      time() - min by (cluster, reason) (
        windlass_oldest_pending_timestamp_seconds{job="windlass",operation=~"schedule|provision",reason!~"NoCompatibleInstanceTypes|LimitsExceeded|NodeClassNotReady|InstanceTypeResolutionFailed|PodNotBinding|DaemonDoesNotFit"} > 0
      ) > 900
    labels:
      severity: critical
    annotations:
      summary: A node was asked for over 15m ago and is not Ready.
      description: The oldest request has waited {{ $value | humanizeDuration }}. Its reason is {{ $labels.reason }}.
      runbook_url: docs/runbooks/WindlassProvisioningStuck.md
      dashboard_url: /d/windlass-lifecycle
  - alert: WindlassDeletionStuck
    expr: |-
      time() - min by (cluster, reason) (
        windlass_oldest_pending_timestamp_seconds{job="windlass",operation="delete"} > 0
      ) > 3600
    labels:
      severity: warning
    annotations:
      summary: A node has been going for over 1h.
      description: The oldest removal has waited {{ $value | humanizeDuration }}. Its reason is {{ $labels.reason }}.
      runbook_url: docs/runbooks/WindlassDeletionStuck.md
      dashboard_url: /d/windlass-lifecycle
  - alert: WindlassPodsUnschedulable
    expr: |-
      time() - min by (cluster, reason) (
        windlass_oldest_pending_timestamp_seconds{job="windlass",operation=~"schedule|provision",reason=~"NoCompatibleInstanceTypes|LimitsExceeded|NodeClassNotReady|InstanceTypeResolutionFailed|PodNotBinding|DaemonDoesNotFit"} > 0
      ) > 1800
    labels:
      severity: warning
    annotations:
      summary: Pods wait for something that no new node would give them.
      description: The oldest has waited {{ $value | humanizeDuration }}. Its reason is {{ $labels.reason }}.
      runbook_url: docs/runbooks/WindlassPodsUnschedulable.md
      dashboard_url: /d/windlass-capacity
- name: windlass-causes
  rules:
  - alert: WindlassAzureThrottling
    expr: sum by (cluster, subscription, bucket) (increase(windlass_azure_throttled_total{job="windlass"}[15m])) > 3 - 0.5
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Azure keeps answering 429.
      description: '{{ $value | printf "%.0f" }} calls in 15 minutes were throttled on bucket {{ $labels.bucket }} of subscription {{ $labels.subscription }}. Another client probably shares it.'
      runbook_url: docs/runbooks/WindlassAzureThrottling.md
      dashboard_url: /d/windlass-azure
  - alert: WindlassCredentialsFailing
    expr: max by (cluster, reason) (windlass_azure_access_failing{job="windlass"}) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Azure does not accept windlass's identity.
      description: Calls fail with {{ $labels.reason }}. Run `windlass doctor`.
      runbook_url: docs/runbooks/WindlassCredentialsFailing.md
      dashboard_url: /d/windlass-azure
  - alert: WindlassQuotaNearlySpent
    expr: |-
      max by (cluster, quota) (windlass_quota_headroom_cores{job="windlass"})
        / max by (cluster, quota) (windlass_quota_limit_cores{job="windlass"} > 0) < 0.1
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A vCPU quota is nearly spent.
      description: '{{ $value | humanizePercentage }} of {{ $labels.quota }} is left.'
      runbook_url: docs/runbooks/WindlassQuotaNearlySpent.md
      dashboard_url: /d/windlass-capacity
  - alert: WindlassCeilingNear
    expr: |-
      min by (cluster, ceiling, name) (windlass_ceiling_headroom_nodes{job="windlass"})
        / clamp_min(max by (cluster, ceiling, name) (windlass_ceiling_limit_nodes{job="windlass"}), 1) < 0.1
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: The cluster is running out of room for nodes.
      description: '{{ $value | humanizePercentage }} of {{ $labels.ceiling }} {{ $labels.name }} is left.'
      runbook_url: docs/runbooks/WindlassCeilingNear.md
      dashboard_url: /d/windlass-capacity
  - alert: WindlassQuotaExhausted
    expr: |-
      sum by (cluster, reason) (increase(windlass_operations_total{job="windlass",state="failed",reason=~"SubscriptionQuotaReached|RegionalQuotaReached"}[30m])) > 1 - 0.5
        or max by (cluster, reason) (windlass_pending_operations{job="windlass",reason=~"SubscriptionQuotaReached|RegionalQuotaReached"}) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Nodes cannot be launched for lack of quota.
      description: Launches fail or pods wait with {{ $labels.reason }}.
      runbook_url: docs/runbooks/WindlassQuotaExhausted.md
      dashboard_url: /d/windlass-capacity
  - alert: WindlassStockOut
    expr: |-
      sum by (cluster, reason) (increase(windlass_operations_total{job="windlass",state="failed",reason=~"SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}[30m])) > 10 - 0.5
        or max by (cluster, reason) (windlass_pending_operations{job="windlass",reason=~"SKUNotAvailable|ZoneNotSupported|.*AllocationFailure"}) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Azure has none of the sizes that a pool allows.
      description: Launches fail or pods wait with {{ $labels.reason }}.
      runbook_url: docs/runbooks/WindlassStockOut.md
      dashboard_url: /d/windlass-capacity
  - alert: WindlassBootsOverdue
    expr: |-
      time() - min by (cluster, pool, reason) (windlass_oldest_boot_timestamp_seconds{job="windlass"} > 0) > 240
        unless on (cluster, pool)
          time() - min by (cluster, pool) (windlass_oldest_boot_timestamp_seconds{job="windlass"} > 0)
            < 2 * sum by (cluster, pool) (increase(windlass_phase_duration_seconds_sum{job="windlass",phase=~"registration|initialization"}[7d]))
              / sum by (cluster, pool) (increase(windlass_phase_duration_seconds_count{job="windlass",phase="initialization"}[7d]) > 0)
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: A pool's new machines are late to become usable nodes.
      description: A machine of pool {{ $labels.pool }} has been booting for {{ $value | humanizeDuration }}. It waits with {{ $labels.reason }}.
      runbook_url: docs/runbooks/WindlassBootsOverdue.md
      dashboard_url: /d/windlass-lifecycle
  - alert: WindlassNodesNotJoining
    expr: |-
      sum by (cluster, pool, reason) (
        increase(windlass_operations_total{job="windlass",state="failed",reason=~"RegistrationTimeout|InitializationTimeout"}[30m])
      ) > 1 - 0.5
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: Azure makes machines that never become usable nodes.
      description: Launches in pool {{ $labels.pool }} end in {{ $labels.reason }}.
      runbook_url: docs/runbooks/WindlassNodesNotJoining.md
      dashboard_url: /d/windlass-lifecycle
  - alert: WindlassPoolBackingOff
    expr: max by (cluster, pool) (windlass_pool_backing_off{job="windlass"}) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: A pool's new nodes keep failing.
      description: Pool {{ $labels.pool }} launches one machine at a time, ever less often. Its LaunchesPossible condition says why.
      runbook_url: docs/runbooks/WindlassPoolBackingOff.md
      dashboard_url: /d/windlass-lifecycle
  - alert: WindlassLeakedMachines
    expr: max by (cluster) (windlass_orphaned_machines{job="windlass"}) >= 1
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: Machines that no claim owns are being paid for.
      description: '{{ $value }} orphaned machines are not being collected.'
      runbook_url: docs/runbooks/WindlassLeakedMachines.md
      dashboard_url: /d/windlass-capacity
  - alert: WindlassClaimsLost
    expr: max by (cluster) (windlass_unclaimed_nodes{job="windlass"}) > 0 or max by (cluster) (windlass_missing_crds{job="windlass"}) > 0
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: Working nodes have lost their claims, or a CRD is gone.
      description: The nodes keep running, but nothing manages them until the CRDs and claims are back.
      runbook_url: docs/runbooks/WindlassClaimsLost.md
      dashboard_url: /d/windlass-capacity
  - alert: WindlassWritesRefused
    expr: sum by (cluster) (increase(windlass_writes_refused_total{job="windlass"}[30m])) > 1 - 0.5
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: Kubernetes refuses windlass's writes.
      description: The WriteRefused events have the policy's own words. Run `windlass doctor`.
      runbook_url: docs/runbooks/WindlassWritesRefused.md
      dashboard_url: /d/windlass-controller
  - alert: WindlassReconcileErrors
    expr: |-
      sum by (cluster, controller) (increase(windlass_reconciles_total{job="windlass",result="error"}[15m]))
        / sum by (cluster, controller) (increase(windlass_reconciles_total{job="windlass"}[15m])) > 0.25
        and sum by (cluster, controller) (increase(windlass_reconciles_total{job="windlass",result="error"}[15m])) > 3 - 0.5
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A controller keeps failing.
      description: '{{ $value | humanizePercentage }} of the {{ $labels.controller }} controller''s passes fail.'
      runbook_url: docs/runbooks/WindlassReconcileErrors.md
      dashboard_url: /d/windlass-controller
- name: windlass-pools
  rules:
  - alert: WindlassAgentPoolNotReady
    expr: |-
      max by (cluster, agent_pool, reason) (windlass_agent_pool_state{job="windlass",state="stalled"}) > 0
        or max by (cluster, agent_pool, reason) (windlass_agent_pool_state{job="windlass",state="reconciling",reason!="Upgrading"}) > 0
        and on (cluster, agent_pool) time() - (windlass_agent_pool_unready_since_timestamp_seconds{job="windlass"} > 0) > 2700
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: An AgentPool is not as its spec says.
      description: '{{ $labels.agent_pool }} is held by {{ $labels.reason }}.'
      runbook_url: docs/runbooks/WindlassAgentPoolNotReady.md
      dashboard_url: /d/windlass-pools
  - alert: WindlassNodeGroupNotOffered
    expr: max by (cluster, group) (windlass_autoscaler_group_offered{job="windlass"}) == 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: cluster-autoscaler cannot use one of its node groups.
      description: '{{ $labels.group }} is configured but not offered. `windlass status` says why.'
      runbook_url: docs/runbooks/WindlassNodeGroupNotOffered.md
      dashboard_url: /d/windlass-pools
  - alert: WindlassNodeGroupStuck
    expr: time() - max by (cluster, group) (windlass_autoscaler_pending_timestamp_seconds{job="windlass"} > 0) > 1200
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: What cluster-autoscaler asked for is not happening.
      description: No request on {{ $labels.group }} has been fulfilled for {{ $value | humanizeDuration }}.
      runbook_url: docs/runbooks/WindlassNodeGroupStuck.md
      dashboard_url: /d/windlass-pools
- name: windlass-disruption
  rules:
  - alert: WindlassChurn
    expr: |-
      sum by (cluster, pool) (increase(windlass_disruption_moves_total{job="windlass",reason="Underutilized",outcome="done"}[6h]))
        > clamp_min(max by (cluster, pool) (windlass_pool_desired_nodes{job="windlass"}), 10)
      or sum by (cluster, pool) (increase(windlass_disruption_moves_total{job="windlass",reason!="Empty",outcome=~"undone|not_delivered"}[6h])) > 3 - 0.5
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A pool keeps moving pods without settling.
      description: Pool {{ $labels.pool }} has had many moves in six hours, or moves that fail.
      runbook_url: docs/runbooks/WindlassChurn.md
      dashboard_url: /d/windlass-disruption
  - alert: WindlassDriftBlocked
    expr: |-
      (
        time() - max by (cluster, pool) (windlass_oldest_drift_timestamp_seconds{job="windlass"} > 0) > 86400
        unless sum by (cluster, pool) (increase(windlass_disruption_moves_total{job="windlass",reason="Drifted",outcome="done"}[6h])) > 0
      )
      or (
        time() - max by (cluster, pool) (windlass_oldest_expiry_timestamp_seconds{job="windlass"} > 0) > 86400
        unless sum by (cluster, pool) (increase(windlass_disruption_moves_total{job="windlass",reason="Expired",outcome="done"}[6h])) > 0
      )
      or max by (cluster, pool) (windlass_nodes_held{job="windlass",hold="ReplacementsDrift"}) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: Drifted or expired nodes are not being replaced.
      description: Something holds the drifted or expired nodes of pool {{ $labels.pool }}; `windlass explain` names it.
      runbook_url: docs/runbooks/WindlassDriftBlocked.md
      dashboard_url: /d/windlass-disruption
  - alert: WindlassLaunchesSuspended
    expr: max by (cluster) (windlass_launches_suspended{job="windlass"}) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: windlass may launch no node.
      description: Pods get no new nodes, and drift, expiry and repair are suspended.
      runbook_url: docs/runbooks/WindlassLaunchesSuspended.md
      dashboard_url: /d/windlass-disruption
