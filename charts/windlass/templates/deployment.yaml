{{- $fixed := dict
  "AZURE_CLUSTER_ID" .Values.clusterId
  "AZURE_CREDENTIAL" "workload-identity"
  "DRY_RUN" .Values.dryRun
  "SYSTEM_NAMESPACE" .Release.Namespace
  "LEADER_ELECTION_NAME" .Values.lease.name
  "LEADER_ELECTION_NAMESPACE" .Values.lease.namespace
  "METRICS_PORT" .Values.ports.metrics
  "HEALTH_PROBE_PORT" .Values.ports.health
  "ENABLE_MACHINES" .Values.machines.enabled
  "ENABLE_AUTOSCALER" .Values.autoscaler.enabled
  "AGENT_POOLS_LEASE_NAME" .Values.agentPools.leaseName
  "AUTOSCALER_LEASE_NAME" .Values.autoscaler.leaseName
  "AUTOSCALER_PORT" .Values.ports.autoscaler
}}
{{- if not (or .Values.machines.enabled .Values.agentPools.enabled .Values.autoscaler.enabled) }}
  {{- fail "enable at least one of machines, agentPools and autoscaler" }}
{{- else if not .Values.agentPools.enabled }}
  {{- $_ := set $fixed "ENABLE_AGENT_POOLS" false }}
{{- end }}
{{- with .Values.agentPools.clusters }}{{ $_ := set $fixed "AGENT_POOL_CLUSTERS" (join "," .) }}{{ end }}
{{- $mounts := .Values.extraVolumeMounts | default list }}
{{- $volumes := .Values.extraVolumes | default list }}
{{- with .Values.autoscaler }}
  {{- with .nodes }}{{ $_ := set $fixed "AUTOSCALER_NODES" (join "," .) }}{{ end }}
  {{- if not .enabled }}
    {{- if .nodes }}{{ fail "autoscaler.nodes needs autoscaler.enabled" }}{{ end }}
  {{- else if eq (empty .tlsSecret) (not .plaintext) }}
    {{- fail "set either autoscaler.tlsSecret or autoscaler.plaintext" }}
  {{- else if .plaintext }}
    {{- $_ := set $fixed "AUTOSCALER_PLAINTEXT" true }}
  {{- else }}
    {{- range $name, $file := dict "CERT" "tls.crt" "KEY" "tls.key" "CLIENT_CA" "ca.crt" }}
      {{- $_ := set $fixed (print "AUTOSCALER_TLS_" $name) (print "/etc/windlass/autoscaler/" $file) }}
    {{- end }}
    {{- $mounts = append $mounts (dict "name" "autoscaler-tls" "mountPath" "/etc/windlass/autoscaler" "readOnly" true) }}
    {{- $volumes = append $volumes (dict "name" "autoscaler-tls" "secret" (dict "secretName" .tlsSecret)) }}
  {{- end }}
{{- end }}
{{- if and .Values.clientId (not (dig "serviceAccount" "create" true .Values.AsMap)) }}{{ $_ := set $fixed "AZURE_CLIENT_ID" .Values.clientId }}{{ end }}
{{- /* Beside its own settings, windlass reads the variables of its libraries. */}}
{{- $known := concat (regexFindAll "\\w+" (.Files.Get "files/settings.txt") -1) (splitList " " "RUST_LOG RUST_BACKTRACE HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY SSL_CERT_FILE SSL_CERT_DIR") }}
{{- range splitList " " "SDK_DISABLED SERVICE_NAME RESOURCE_ATTRIBUTES TRACES_EXPORTER TRACES_SAMPLER TRACES_SAMPLER_ARG BSP_SCHEDULE_DELAY BSP_EXPORT_TIMEOUT BSP_MAX_QUEUE_SIZE BSP_MAX_EXPORT_BATCH_SIZE SPAN_ATTRIBUTE_COUNT_LIMIT SPAN_EVENT_COUNT_LIMIT SPAN_LINK_COUNT_LIMIT" }}
  {{- $known = append $known (print "OTEL_" .) }}
{{- end }}
{{- range splitList " " "ENDPOINT PROTOCOL COMPRESSION CERTIFICATE CLIENT_CERTIFICATE CLIENT_KEY HEADERS TIMEOUT INSECURE" }}
  {{- $known = concat $known (list (print "OTEL_EXPORTER_OTLP_" .) (print "OTEL_EXPORTER_OTLP_TRACES_" .)) }}
{{- end }}
{{- range $name, $value := .Values.settings }}
  {{- include "windlass.known" (list "settings" $name $known "a setting in docs/settings.md; any other variable goes in extraEnv") }}
  {{- if and (hasKey $fixed $name) (ne $name "AZURE_CREDENTIAL") }}
    {{- fail (printf "settings.%s follows from the chart's other values; set that value instead" $name) }}
  {{- else if has $name (list "AZURE_CLIENT_SECRET" "OTEL_EXPORTER_OTLP_HEADERS" "OTEL_EXPORTER_OTLP_TRACES_HEADERS") }}
    {{- fail (printf "settings.%s would put a secret in the release; take it from a Secret with extraEnv" $name) }}
  {{- else if and (eq $name "DISABLE_LEADER_ELECTION") (eq (lower (toString $value)) "true") (gt (int $.Values.replicas) 1) }}
    {{- fail "settings.DISABLE_LEADER_ELECTION needs replicas=1: each replica would buy nodes for the same pods" }}
  {{- end }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "windlass.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # With a node for each replica and no more, a surge would have nowhere to run.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "windlass.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "windlass.labelsWith" (list . (merge dict (.Values.podLabels | default dict) (dict "azure.workload.identity/use" "true"))) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "windlass.serviceAccount" . }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: windlass
          {{- with .Values.image }}
          image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
          imagePullPolicy: {{ .pullPolicy }}
          {{- end }}
          args: [run]
          env:
            {{- range $name, $value := mergeOverwrite $fixed .Values.settings }}
            - name: {{ $name }}
              value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
            {{- end }}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.ports.metrics }}}
            - {name: health, containerPort: {{ .Values.ports.health }}}
            {{- if .Values.autoscaler.enabled }}
            - {name: autoscaler, containerPort: {{ .Values.ports.autoscaler }}}
            {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: {{ toJson $mounts }}
      volumes: {{ toJson $volumes }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ toJson (ternary . (merge (dict "labelSelector" (dict "matchLabels" (include "windlass.selector" $ | fromYaml))) .) (hasKey . "labelSelector")) }}
        {{- end }}
      {{- end }}
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: karpenter.sh/nodepool, operator: DoesNotExist}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "windlass.selector" . | nindent 18 }}
        {{- end }}
