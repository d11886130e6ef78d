# Required: the cluster's resource ID, from `az aks show --query id`.
clusterId: ""
# Required: the client ID of the managed identity that is federated with the ServiceAccount.
# It may stay empty if you bring a ServiceAccount that names the identity.
clientId: ""

serviceAccount:
  # When off, the roles are bound to your own, which `name` must name.
  create: true
  # Defaults to the Deployment's name. The identity's federated credential must have the same.
  name: ""
  labels: {}
  annotations: {}

# For every object, and the pods.
commonLabels: {}

image:
  # Required: where you pushed the image built from the Dockerfile.
  repository: ""
  # Defaults to the chart's appVersion. A digest, when set, is used instead.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Any variable that `windlass run --help` lists, and the standard OTEL_* and proxy ones. Any other
# name is refused. For example:
#   LOG_LEVEL: debug
#   KARPENTER_METRICS: true
#   OTEL_EXPORTER_OTLP_ENDPOINT: http://collector.monitoring:4318
settings: {}
# Further container variables in Kubernetes's own form, for values that come from a Secret.
extraEnv: []
# For a CA file, say.
extraVolumes: []
extraVolumeMounts: []

# Report what would be launched and removed, with read-only rights and no Lease.
dryRun: false

crds:
  # The CRDs upgrade with the chart and stay after an uninstall. Turn this off to run on the ones
  # that Karpenter installed.
  install: true

# Each part can run alone, and then gets only its own CRDs, permissions and Lease. With machines
# off, windlass can run beside Karpenter.
machines:
  enabled: true

agentPools:
  # They start once the AgentPool CRD is installed.
  enabled: true
  # The IDs of other clusters that an AgentPool may name.
  clusters: []
  leaseName: windlass-agent-pools

# The gRPC service for cluster-autoscaler's externalgrpc provider.
autoscaler:
  enabled: false
  # Node groups, as MIN:MAX:POOL/SIZE or MIN:MAX:POOL. AgentPools can add more.
  nodes: []
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager makes it. Clients need a certificate
  # from the same authority.
  tlsSecret: ""
  # In place of TLS. Whoever reaches the port can then delete nodes.
  plaintext: false
  leaseName: windlass-autoscaler

# By default Karpenter's own Lease, so that only one of the two acts at a time.
lease:
  namespace: kube-system
  name: karpenter-leader-election
  # Gives renewals the API server's priority for leader election, so that load does not cost the Lease.
  flowSchema: true

replicas: 2
priorityClassName: system-cluster-critical
# The memory request is enough for 5,000 nodes and 50,000 pods; docs/performance.md has the simulated figures.
resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}
podLabels: {}
podAnnotations: {}
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
# When empty: never on a node that windlass manages, and the replicas on different nodes.
affinity: {}
# One without a labelSelector gets that of windlass's pods.
topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}

podDisruptionBudget:
  enabled: true
  # Set one, to a number or a percentage. With neither, maxUnavailable is 1.
  minAvailable: null
  maxUnavailable: null
  unhealthyPodEvictionPolicy: AlwaysAllow

ports:
  metrics: 8080
  health: 8081
  autoscaler: 8086

serviceMonitor:
  enabled: false
  # azmonitoring.coreos.com for Azure Managed Prometheus.
  apiGroup: monitoring.coreos.com
  interval: 30s
  scrapeTimeout: ""
  # In the Prometheus Operator's form. The alerts need the label job="windlass".
  relabelings: []
  metricRelabelings: []
  # What your Prometheus selects monitors by.
  labels: {}

prometheusRule:
  enabled: false
  # What your Prometheus selects rules by.
  labels: {}
  # For every alert, to route it by.
  alertLabels: {}
  # Changes to single alerts; docs/alerts.md lists their names and thresholds. For example:
  #   WindlassChurn: {enabled: false}
  #   WindlassProvisioningStuck: {for: 2m, labels: {severity: warning}, thresholds: {age: 20m}}
  alerts: {}
  # Prefixes for the alerts' links: where the repository's files are served, and Grafana.
  repositoryUrl: ""
  grafanaUrl: ""

# One ConfigMap per dashboard, for Grafana's sidecar.
dashboards:
  enabled: false
  # Defaults to the release's.
  namespace: ""
  folder: Windlass
  labels:
    grafana_dashboard: "1"

networkPolicy:
  enabled: false
  # Who may scrape; anyone when empty.
  metricsFrom: []
  # Who may call the autoscaler service; anyone when empty.
  autoscalerFrom: []
  # Beside DNS and HTTPS, which reach the API server and Azure. A collector needs a rule here.
  extraEgress: []
