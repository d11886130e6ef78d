# The source of the JSON boards. Edit it, then run `make generate`.
#
# A panel is `KIND: title` with `about`, `unit` (default: short), `width` (of 24; default 12, for a
# stat 4) and `queries`, a map from legend to PromQL. Kinds are stat, graph, stack and heatmap;
# `line` draws a threshold. In a query, [] is the rate interval and {pool} the pool variable, and
# every metric is matched against the cluster, job and instance variables.

overview:
  title: Overview and SLOs
  about: Do pods get their nodes, and is anything stuck?
  rows:
    Now:
      - stat: Ready nodes
        width: 3
        about: Claims whose node is Ready and initialized.
        queries: {nodes: 'sum(max by (cluster, pool) (windlass_nodeclaims{pool,phase="ready"}))'}
      - stat: On their way
        width: 3
        about: Claims that are launching, registering or initializing.
        queries: {claims: 'sum(max by (cluster, pool, phase) (windlass_nodeclaims{pool,phase=~"launching|registering|initializing"}))'}
      - stat: Pods with no prospect
        about: Pending pods for which no node can be launched. `windlass explain pod/NAME` says why.
        line: 1
        queries: {pods: 'sum(max by (cluster, reason) (windlass_pending_operations{operation="schedule"}))'}
      - stat: Longest wait
        width: 3
        about: The age of the oldest request for a node that is not yet met. It pages at 15 minutes.
        unit: s
        line: 900
        queries:
          wait: >-
            max(time() - (windlass_oldest_pending_timestamp_seconds{operation=~"schedule|provision"} > 0))
            or min(windlass_oldest_pending_timestamp_seconds)
      - stat: 429s
        width: 3
        about: Calls that Azure throttled in the time range.
        line: 1
        queries: {calls: 'round(sum(increase(windlass_azure_throttled_total[$__range])))'}
      - &cost
        stat: Cost per hour
        about: VMs and their OS disks, after overlays and commitments.
        unit: currencyUSD
        queries: {cost: 'sum(max by (cluster, pool, capacity_type) (windlass_pool_hourly_cost_dollars{pool}))'}
      - &paused
        stat: Pools paused
        about: Pools in which `windlass pause` holds every node. A pause that cannot be read has no end; `windlass status` says why.
        line: 1
        queries:
          pools: 'sum(max by (cluster, pool) (windlass_pool_paused{pool}))'
          unreadable: 'sum(max by (cluster) (windlass_unreadable_pauses))'
    Objectives:
      - stat: Error budget left
        about: The share of each objective's 30-day budget that is unspent. It has no value until there has been an event.
        unit: percentunit
        queries: {'{{cluster}} {{slo}}': '1 - slo:windlass_errors:ratio_rate30d / slo:windlass_error_budget:ratio'}
        width: 12
      - stat: Events in 30 days
        about: The counts behind the budgets. A ratio of few events says little.
        width: 12
        queries:
          '{{slo}} all': 'round(sum by (slo) (slo:windlass_events:increase30d))'
          '{{slo}} bad': 'round(sum by (slo) (slo:windlass_bad_events:increase30d))'
      - graph: Burn rate over 1 hour
        about: How many times faster than allowed the budget goes. Above the line it pages, given three bad events.
        line: 14.4
        queries: {'{{cluster}} {{slo}}': 'slo:windlass_errors:ratio_rate1h / slo:windlass_error_budget:ratio'}
      - graph: Bad events in 1 hour
        about: Late nodes, failed launches and late removals.
        line: 3
        queries: {'{{slo}}': 'round(sum by (slo) (slo:windlass_bad_events:increase1h))'}
    Nodes:
      - graph: Desired and Ready nodes
        about: A gap that stays open is a stall.
        queries:
          desired: 'sum(max by (cluster, pool) (windlass_pool_desired_nodes{pool}))'
          ready: 'sum(max by (cluster, pool) (windlass_nodeclaims{pool,phase="ready"}))'
      - graph: Time to Ready
        about: From a pod's being found unschedulable to its node's being Ready. The line is the objective; dots lead to traces.
        unit: s
        line: 600
        queries:
          median: 'histogram_quantile(0.5, sum by (le) (rate(windlass_provisioning_duration_seconds_bucket{pool}[])))'
          p99: 'histogram_quantile(0.99, sum by (le) (rate(windlass_provisioning_duration_seconds_bucket{pool}[])))'
      - &waits
        stack: What is waiting, and why
        about: Unfinished operations by reason. Schedule counts pods; the others count claims.
        queries: {'{{operation}} {{reason}}': 'sum by (operation, reason) (max by (cluster, operation, reason) (windlass_pending_operations))'}
      - &failures
        stack: Failed launches
        about: By reason. Stock-outs and quota errors move on to another offering and spend no error budget.
        queries: {'{{reason}}': 'sum by (reason) (increase(windlass_operations_total{pool,state="failed"}[])) > 0'}

lifecycle:
  title: Node lifecycle
  about: Where does a node's time go, on its way in and out?
  rows:
    In flight:
      - stack: Claims by phase
        about: Every claim that is not simply Ready.
        width: 8
        queries: {'{{phase}}': 'sum by (phase) (max by (cluster, pool, phase) (windlass_nodeclaims{pool,phase!="ready"}))'}
      - {<<: *waits, width: 8}
      - graph: Oldest unfinished operation
        about: Its age, by reason. Histograms record only what ends, so a stall shows here and nowhere below.
        unit: s
        width: 8
        line: 900
        queries: {'{{operation}} {{reason}}': 'time() - min by (operation, reason) (windlass_oldest_pending_timestamp_seconds > 0)'}
    Provisioning:
      - heatmap: Time to Ready
        about: From a pod's being found unschedulable to its node's being Ready. Dots lead to traces.
        queries: {'{{le}}': 'sum by (le) (increase(windlass_provisioning_duration_seconds_bucket{pool}[]))'}
      - stack: Mean time to Ready, by phase
        about: The phases add up to the whole. Limiter wait is time spent within windlass's Azure allowance.
        unit: s
        queries:
          '{{phase}}': >-
            sum by (phase) (rate(windlass_phase_duration_seconds_sum{pool,operation="provision"}[]))
            / sum by (phase) (rate(windlass_phase_duration_seconds_count{pool,operation="provision"}[]))
      - graph: Launches
        about: Begun, and ended in each terminal state.
        width: 8
        queries:
          begun: 'sum(increase(windlass_operations_started_total{pool,operation="provision"}[]))'
          '{{state}}': 'sum by (state) (increase(windlass_operations_total{pool,operation="provision"}[]))'
      - {<<: *failures, width: 8}
      - graph: Slowest phases
        about: The 99th percentile of each phase, of launches and removals alike.
        unit: s
        width: 8
        queries: {'{{phase}}': 'histogram_quantile(0.99, sum by (le, phase) (rate(windlass_phase_duration_seconds_bucket{pool}[])))'}
    Removal:
      - heatmap: Time to remove
        about: From a claim's deletion to its machine's being seen gone.
        queries: {'{{le}}': 'sum by (le) (increase(windlass_deletion_duration_seconds_bucket{pool}[]))'}
      - stack: Mean time to remove, by phase
        about: Draining includes the wait for volumes to detach.
        unit: s
        queries:
          '{{phase}}': >-
            sum by (phase) (rate(windlass_phase_duration_seconds_sum{pool,operation="delete"}[]))
            / sum by (phase) (rate(windlass_phase_duration_seconds_count{pool,operation="delete"}[]))
      - stack: Removals
        about: Finished removals, by why the node went.
        queries: {'{{reason}}': 'sum by (reason) (increase(windlass_operations_total{pool,operation="delete"}[])) > 0'}
      - stack: Evictions
        about: Requests to evict a pod. Blocked means that a disruption budget refused.
        queries: {'{{result}}': 'sum by (result) (increase(windlass_evictions_total[]))'}

azure:
  title: Azure API and throttling
  about: How much of Azure's call allowance is spent, on what, and does Azure answer?
  rows:
    Now:
      - stat: Calls
        about: Requests to Azure in the time range, retries included.
        queries: {calls: 'round(sum(increase(windlass_azure_requests_total[$__range])))'}
      - stat: 429s
        about: Calls that Azure throttled in the time range.
        line: 1
        queries: {calls: 'round(sum(increase(windlass_azure_throttled_total[$__range])))'}
      - stat: Emptiest bucket
        about: The share that is left in the most drained of Azure's token buckets.
        unit: percentunit
        queries: {left: 'min(windlass_azure_bucket_tokens / windlass_azure_bucket_capacity_tokens)'}
      - stat: Access refused
        about: 1 while Azure refuses the credential or a permission. Run `windlass doctor`.
        line: 1
        queries: {refused: 'max(windlass_azure_access_failing)'}
      - stat: Token expires in
        about: The access token is renewed by the first call near its expiry.
        unit: s
        queries: {left: 'max(windlass_azure_token_expiry_timestamp_seconds > 0) - time()'}
      - stat: Batching off
        about: 1 while creates go singly because Azure ignored or refused the batch header.
        line: 1
        queries: {fallback: 'max(windlass_azure_batch_fallback)'}
    Allowance:
      - graph: Tokens left
        about: Calls that each bucket would allow now. AKS reports no level, so this is windlass's model.
        queries: {'{{subscription}} {{bucket}}': 'min by (subscription, bucket) (windlass_azure_bucket_tokens)'}
      - stack: 429s by bucket
        about: Windlass alone stays within the buckets, so these point to another client of the subscription.
        queries: {'{{subscription}} {{bucket}}': 'sum by (subscription, bucket) (increase(windlass_azure_throttled_total[])) > 0'}
      - heatmap: Wait for the limiter
        about: Time that a request spent in windlass, waiting for a token.
        queries: {'{{le}}': 'sum by (le) (increase(windlass_azure_limiter_wait_seconds_bucket[]))'}
      - graph: Refill rate
        about: The rate that windlass allows itself. It drops after a 429 and recovers by itself.
        unit: reqps
        queries: {'{{subscription}} {{bucket}}': 'min by (subscription, bucket) (windlass_azure_bucket_refill_tokens_per_second)'}
    Calls:
      - stack: Calls by operation
        about: Requests to Azure, retries included.
        unit: reqps
        queries: {'{{operation}}': 'sum by (operation) (rate(windlass_azure_requests_total[])) > 0'}
      - graph: Failures and retries
        about: Requests that did not succeed, by outcome. A 404 is an answer and is left out.
        queries:
          '{{outcome}}': 'sum by (outcome) (increase(windlass_azure_requests_total{outcome!~"success|not_found"}[]))'
          retries: 'sum(increase(windlass_azure_retries_total[]))'
          token failures: 'sum(increase(windlass_azure_token_requests_total{result="failure"}[]))'
      - heatmap: Azure's time to answer
        about: Without any wait for the limiter. Dots lead to traces, which hold Azure's request IDs.
        queries: {'{{le}}': 'sum by (le) (increase(windlass_azure_request_duration_seconds_bucket[]))'}
      - graph: Machines in a call
        about: The mean size of create and delete batches.
        queries:
          '{{kind}}': >-
            sum by (kind) (rate(windlass_azure_batch_size_machines_sum[]))
            / sum by (kind) (rate(windlass_azure_batch_size_machines_count[]))

capacity:
  title: Capacity and cost
  about: What can still be bought, and what does it cost?
  rows:
    Now:
      - {<<: *cost, width: 6}
      - stat: Offerings avoided
        about: Entries in the list of sizes and zones that Azure lately refused.
        width: 6
        queries: {entries: 'sum(max by (cluster, reason) (windlass_unavailable_offerings))'}
      - stat: Pools not Ready
        about: Pools that cannot launch nodes. `windlass explain nodepool/NAME` says why.
        width: 6
        line: 1
        queries: {pools: 'sum(1 - max by (cluster, pool) (windlass_pool_ready{pool}))'}
      - stat: Orphaned machines
        about: Machines that no claim owns. Collection halts when many appear at once.
        width: 6
        line: 1
        queries:
          orphans: 'sum(max by (cluster) (windlass_orphaned_machines))'
          halted: 'max(windlass_orphan_collection_halted)'
    Quota and stock:
      - graph: Quota spent
        about: Of each vCPU quota in use, with launches in flight. It warns above the line.
        unit: percentunit
        line: 0.9
        queries: {'{{quota}}': '1 - min by (quota) (windlass_quota_headroom_cores) / max by (quota) (windlass_quota_limit_cores > 0)'}
      - graph: vCPUs left
        about: What each quota in use still allows.
        queries: {'{{quota}}': 'min by (quota) (windlass_quota_headroom_cores)'}
      - graph: Room for nodes
        about: How many more nodes the pod range, each subnet and the tier allow.
        queries: {'{{ceiling}} {{name}}': 'min by (ceiling, name) (windlass_ceiling_headroom_nodes)'}
      - graph: Avoided offerings, and for how much longer
        about: Size, zone and capacity type, with why. A star stands for all.
        unit: s
        queries:
          '{{size}} {{zone}} {{capacity_type}} {{reason}}': >-
            max by (size, zone, capacity_type, reason) (windlass_offering_unavailable_until_timestamp_seconds) - time()
      - stack: Pods for which nothing can be launched
        about: By reason.
        queries: {'{{reason}}': 'sum by (reason) (max by (cluster, reason) (windlass_pending_operations{operation="schedule"}))'}
    Cost:
      - stack: Cost per hour, by pool
        about: VMs and their OS disks, after overlays and commitments.
        unit: currencyUSD
        queries: {'{{pool}} {{capacity_type}}': 'sum by (pool, capacity_type) (max by (cluster, pool, capacity_type) (windlass_pool_hourly_cost_dollars{pool}))'}
      - stack: Claims by pool
        about: In every phase.
        queries: {'{{pool}}': 'sum by (pool) (max by (cluster, pool, phase) (windlass_nodeclaims{pool}))'}

controller:
  title: Controller health
  about: Is windlass itself alive, leading and keeping up?
  rows:
    Now:
      - stat: Replicas up
        about: Replicas that Prometheus can scrape.
        width: 6
        queries: {replicas: 'sum(up)'}
      - stat: Leader
        about: The replica that holds the lease. There should be exactly one a cluster.
        width: 6
        queries: {'{{instance}}': 'max by (instance) (windlass_leader)'}
      - stat: Leading for
        about: Time since the leader took over.
        unit: s
        width: 6
        queries: {time: 'time() - max(windlass_leader_since_timestamp_seconds)'}
      - stat: Versions
        about: Replicas by release.
        width: 6
        queries: {'{{version}}': 'count by (version) (windlass_build_info)'}
    Controllers:
      - stack: Passes
        about: Reconciles by controller and result. A conflict is a lost race, and simply runs again.
        unit: ops
        queries: {'{{controller}} {{result}}': 'sum by (controller, result) (rate(windlass_reconciles_total[])) > 0'}
      - graph: Time of a pass
        about: The 99th percentile, and that of planning alone.
        unit: s
        queries:
          '{{controller}}': 'histogram_quantile(0.99, sum by (le, controller) (rate(windlass_reconcile_duration_seconds_bucket[])))'
          planning: 'histogram_quantile(0.99, sum by (le) (rate(windlass_planning_duration_seconds_bucket[])))'
      - graph: Queue depth
        about: Objects that are due and wait for a worker.
        width: 8
        queries: {'{{controller}}': 'max by (controller) (windlass_queue_depth)'}
      - graph: Wait in the queue
        about: The 99th percentile.
        unit: s
        width: 8
        queries: {'{{controller}}': 'histogram_quantile(0.99, sum by (le, controller) (rate(windlass_queue_wait_seconds_bucket[])))'}
      - graph: Age of the last full read
        about: A saw-tooth is healthy; a line that keeps rising is a frozen loop.
        unit: s
        width: 8
        queries: {'{{source}}': 'time() - max by (source) (windlass_last_sync_timestamp_seconds > 0)'}
    Process:
      - graph: CPU
        about: Cores in use.
        width: 8
        queries: {'{{instance}}': 'sum by (instance) (rate(process_cpu_seconds_total[]))'}
      - graph: Memory
        about: Resident memory.
        unit: bytes
        width: 8
        queries: {'{{instance}}': 'max by (instance) (process_resident_memory_bytes)'}
      - graph: Spans
        about: Spans that reached the collector, and those lost.
        width: 8
        queries:
          exported: 'sum(increase(windlass_spans_exported_total[]))'
          '{{cause}}': 'sum by (cause) (increase(windlass_spans_dropped_total[]))'

pools:
  title: Agent pools and cluster-autoscaler
  about: Are AgentPools as declared, and does cluster-autoscaler get what it asks for?
  rows:
    AgentPools:
      - stack: States
        about: Each AgentPool under the reason of its Ready condition. `windlass explain agentpool/NAME` says more.
        width: 8
        queries: {'{{agent_pool}} {{reason}}': 'max by (agent_pool, reason) (windlass_agent_pool_state)'}
      - stack: Nodes
        about: The count that AKS has for each AgentPool.
        width: 8
        queries: {'{{agent_pool}}': 'max by (agent_pool) (windlass_agent_pool_nodes)'}
      - stack: Writes
        about: By kind and Azure's first answer. A settled pool gets none.
        width: 8
        queries: {'{{kind}} {{result}}': 'sum by (kind, result) (increase(windlass_agent_pool_writes_total[])) > 0'}
    Node groups:
      - graph: Target and running
        about: A lasting gap is capacity that was asked for and has not come.
        width: 8
        queries: {'{{group}} {{kind}}': 'max by (group, kind) (windlass_autoscaler_group_nodes{kind=~"target|running|failed"})'}
      - graph: Offered
        about: 0 for a configured group that cluster-autoscaler is not told of. `windlass status` says why.
        width: 8
        queries: {'{{group}}': 'max by (group) (windlass_autoscaler_group_offered)'}
      - graph: Wait without progress
        about: How long a group's requests have waited with none fulfilled. It alerts at 20 minutes.
        unit: s
        line: 1200
        width: 8
        queries: {'{{group}}': 'time() - max by (group) (windlass_autoscaler_pending_timestamp_seconds > 0)'}
    The gRPC service:
      - stack: Calls
        about: By method and result.
        unit: reqps
        queries: {'{{method}} {{result}}': 'sum by (method, result) (rate(windlass_autoscaler_calls_total[])) > 0'}
      - graph: Time to answer
        about: The 99th percentile. Reads come from memory; a write waits for the Kubernetes API server.
        unit: s
        line: 0.05
        queries: {'{{method}}': 'histogram_quantile(0.99, sum by (le, method) (rate(windlass_autoscaler_call_duration_seconds_bucket[])))'}

disruption:
  title: Disruption and savings
  about: Which nodes go, what does that save, and what holds the rest?
  rows:
    Now:
      - stat: Taken off the hourly bill
        about: By the consolidations in the time range. Empty nodes and rolls do not count, and later growth is not deducted.
        unit: currencyUSD
        queries: {saved: 'sum(increase(windlass_disruption_hourly_savings_microdollars_total{pool}[$__range])) / 1e6'}
      - stat: Drifted nodes
        about: Nodes that have drifted and are not going yet.
        queries: {nodes: 'sum(windlass_nodes_drifted{pool})'}
      - stat: Oldest drift
        about: How long the first of them has waited.
        unit: s
        queries: {age: 'time() - min(windlass_oldest_drift_timestamp_seconds{pool} > 0) or vector(0)'}
      - stat: Launches suspended
        about: 1 while a setting allows no launch.
        queries: {suspended: 'max(windlass_launches_suspended)'}
      - *paused
      - stat: Pause ends in
        about: Until the last of the pools' pauses ends; 0 if there is none.
        unit: s
        queries: {left: 'clamp_min(max(windlass_pool_paused_until_timestamp_seconds{pool}) - time(), 0)'}
    Moves:
      - stack: Moves
        about: By reason and outcome. Many that are undone or not delivered are churn.
        queries: {'{{reason}} {{outcome}}': 'sum by (reason, outcome) (increase(windlass_disruption_moves_total{pool}[]))'}
      - stack: Savings
        about: Dollars an hour that consolidations took off the bill.
        unit: currencyUSD
        queries: {'{{pool}}': 'sum by (pool) (increase(windlass_disruption_hourly_savings_microdollars_total{pool}[])) / 1e6'}
    What holds nodes:
      - stack: Nodes that stay
        about: By reason. For one node, run `windlass explain node/NAME`.
        width: 8
        queries: {'{{hold}}': 'sum by (hold) (windlass_nodes_held{pool})'}
      - graph: Budget left
        about: How many more nodes may go.
        width: 8
        queries: {'{{pool}} {{reason}}': 'max by (pool, reason) (windlass_disruptions_allowed{pool})'}
      - graph: Time spent searching
        about: The share of time that goes into looking for consolidations.
        unit: percentunit
        width: 8
        queries: {search: 'sum(rate(windlass_consolidation_search_duration_seconds_sum[]))'}

cost:
  title: Where the money goes
  about: Who pays for the nodes, and how much is idle? `windlass cost` has the same figures.
  rows:
    Now:
      - *cost
      - stat: Cost per month
        about: At the present rate, for 730 hours.
        unit: currencyUSD
        queries: {cost: '730 * sum(max by (cluster, pool, capacity_type) (windlass_pool_hourly_cost_dollars{pool}))'}
      - stat: Idle per hour
        about: What no pod requests and no buffer keeps.
        unit: currencyUSD
        queries: {idle: 'sum(max by (cluster, pool, use) (windlass_pool_hourly_cost_by_use_dollars{pool,use="idle"}))'}
      - stat: Headroom per hour
        about: The room that CapacityBuffers keep.
        unit: currencyUSD
        queries: {headroom: 'sum(max by (cluster, pool, use) (windlass_pool_hourly_cost_by_use_dollars{pool,use="headroom"}))'}
      - stat: Nodes that got no pod
        about: Removed in the time range without ever having had a pod other than a daemon.
        queries: {nodes: 'round(sum(increase(windlass_unused_nodes_total{pool}[$__range])))'}
      - stat: Spent on those nodes
        about: In their whole lives, before commitments.
        unit: currencyUSD
        queries: {spent: 'sum(increase(windlass_unused_nodes_cost_microdollars_total{pool}[$__range])) / 1e6'}
    The split:
      - stack: Cost per hour, by use
        about: The four add up to the bill.
        unit: currencyUSD
        queries: {'{{use}}': 'sum by (use) (max by (cluster, pool, use) (windlass_pool_hourly_cost_by_use_dollars{pool}))'}
      - stack: Workloads' cost per hour, by namespace
        about: Over all pools, whatever pool is chosen above. The 50 dearest have their own series.
        unit: currencyUSD
        queries: {'{{workload_namespace}}': 'sum by (workload_namespace) (max by (cluster, workload_namespace) (windlass_namespace_hourly_cost_dollars))'}
      - graph: Idle share, by pool
        about: A share that stays high points to consolidation that is held, or to sizes that fit the pods badly.
        unit: percentunit
        queries:
          '{{pool}}': >-
            sum by (pool) (max by (cluster, pool) (windlass_pool_hourly_cost_by_use_dollars{pool,use="idle"}))
            / (sum by (pool) (max by (cluster, pool, use) (windlass_pool_hourly_cost_by_use_dollars{pool})) > 0)
      - stack: Nodes that got no pod, by pool
        about: Counted as each is removed.
        queries: {'{{pool}}': 'sum by (pool) (increase(windlass_unused_nodes_total{pool}[]))'}
