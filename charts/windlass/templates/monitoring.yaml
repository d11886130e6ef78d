apiVersion: v1
kind: Service
metadata:
  {{- include "windlass.metadata" . | nindent 2 }}
spec:
  # A replica that is not ready is the one whose metrics are wanted.
  publishNotReadyAddresses: true
  selector:
    {{- include "windlass.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.ports.metrics }}, targetPort: metrics}

{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: {{ .Values.serviceMonitor.apiGroup }}/v1
kind: ServiceMonitor
metadata:
  {{- include "windlass.metadataWith" (list . .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  # Makes job="windlass", which the rules expect, whatever the release is called.
  jobLabel: app.kubernetes.io/name
  labelLimit: 63
  labelNameLengthLimit: 511
  labelValueLengthLimit: 1023
  selector:
    matchLabels:
      {{- include "windlass.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # karpenter_pods_state has a namespace label of its own.
      honorLabels: true
      {{- range $field := list "scrapeTimeout" "relabelings" "metricRelabelings" }}
      {{- with get $.Values.serviceMonitor $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
{{- end }}

{{- if .Values.dashboards.enabled }}
{{- $dashboards := .Files.Glob "files/dashboards/*.json" }}
{{- /* Git writes a link as a small text file where links are turned off, as they often are on Windows. */}}
{{- if not $dashboards }}
  {{- fail "the symbolic link in the chart's files/ is broken: clone with `git -c core.symlinks=true`, or use a packaged chart" }}
{{- end }}
{{- range $path, $_ := $dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "windlass.name" $ }}-dashboard-{{ base $path | trimSuffix ".json" }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- include "windlass.labelsWith" (list $ $.Values.dashboards.labels) | nindent 4 }}
  annotations:
    grafana_folder: {{ $.Values.dashboards.folder | quote }}
data:
  windlass-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
