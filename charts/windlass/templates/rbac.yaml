{{- $account := .Values.serviceAccount | default dict }}
{{- if dig "create" true $account }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "windlass.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "windlass.labelsWith" (list . $account.labels) | nindent 4 }}
  annotations:
    {{- merge (dict "azure.workload.identity/client-id" (required "clientId is required" .Values.clientId)) ($account.annotations | default dict) | toYaml | nindent 4 }}
{{- end }}

{{- define "windlass.rbac" }}
{{- $name := include "windlass.name" . -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "windlass.labels" . | nindent 4 }}
rules:
  {{- if .Values.machines.enabled }}
  # What planning reads.
  - apiGroups: [""]
    resources: [limitranges, namespaces, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes, storageclasses, volumeattachments]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  # Watched only once a CapacityBuffer or SCHEDULER_CONFIG calls for them.
  - apiGroups: [""]
    resources: [podtemplates, replicationcontrollers, services]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets]
    verbs: [list, watch]
  {{- range $group, $resource := dict "karpenter.sh" "nodeoverlays" "windlass.dev" "commitments" "autoscaling.x-k8s.io" "capacitybuffers" }}
  - apiGroups: [{{ $group }}]
    resources: [{{ $resource }}]
    verbs: [list, watch]
  - apiGroups: [{{ $group }}]
    resources: [{{ $resource }}/status]
    verbs: [patch]
  {{- end }}
  # Draining. A pod is deleted, not evicted, only once its node's grace period has run out.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
  # For `windlass status` and `explain`, run in the pod.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [karpenter.sh]
    resources: [nodepools]
    verbs: [list, watch, patch]
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims/status, nodepools/status]
    verbs: [patch]
  # What the API server asks of whoever sets an owner reference that blocks deletion.
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims/finalizers, nodepools/finalizers]
    verbs: [update]
  - apiGroups: [karpenter.azure.com]
    resources: [aksnodeclasses]
    verbs: [list, watch, patch]
  - apiGroups: [karpenter.azure.com]
    resources: [aksnodeclasses/status]
    verbs: [patch]
  # To notice a CRD being deleted, and to read the defaults of a newer Karpenter's CRDs.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [nodeclaims.karpenter.sh, nodepools.karpenter.sh, aksnodeclasses.karpenter.azure.com]
    verbs: [get]
  {{- end }}
  {{- if .Values.agentPools.enabled }}
  - apiGroups: [windlass.dev]
    resources: [agentpools]
    verbs: [list, watch, patch]
  - apiGroups: [windlass.dev]
    resources: [agentpools/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
  {{- if .Values.autoscaler.enabled }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  {{- end }}
---
{{ include "windlass.binding" (list . "ClusterRole" $name "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "windlass.metadata" . | nindent 2 }}
rules:
  {{- if .Values.machines.enabled }}
  # A create cannot be limited to a name.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames:
      - windlass-journal-pending
      {{- range until 12 }}
      - windlass-journal-nodes-{{ . }}
      {{- end }}
      {{- range until 4 }}
      - windlass-journal-waits-{{ . }}
      {{- end }}
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [windlass-state]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [windlass-pause, windlass-retry]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [upcoming-maintenance-window]
    verbs: [get]
  {{- end }}
  {{- if .Values.autoscaler.enabled }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [windlass-autoscaler]
    verbs: [get, create, patch]
  {{- end }}
---
{{ include "windlass.binding" (list . "Role" $name .Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Values.lease.namespace | quote }}
  labels:
    {{- include "windlass.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames:
      {{- if .Values.machines.enabled }}
      - {{ .Values.lease.name | quote }}
      {{- end }}
      {{- if .Values.agentPools.enabled }}
      - {{ .Values.agentPools.leaseName | quote }}
      {{- end }}
      {{- if .Values.autoscaler.enabled }}
      - {{ .Values.autoscaler.leaseName | quote }}
      {{- end }}
    verbs: [get, update]
  {{- if .Values.machines.enabled }}
  # Karpenter's maintenance window, which applies unless windlass's namespace has its own.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [upcoming-maintenance-window]
    verbs: [get]
  {{- end }}
---
{{ include "windlass.binding" (list . "Role" (printf "%s-lease" $name) .Values.lease.namespace) }}
{{- end }}

{{- /* A dry run gets the same rules, cut down to their read verbs. */}}
{{- if .Values.dryRun }}
{{- range splitList "\n---\n" (include "windlass.rbac" .) }}
{{- $object := fromYaml . }}
{{- if $object.rules }}
  {{- $rules := list }}
  {{- range $rule := $object.rules }}
    {{- with without $rule.verbs "create" "update" "patch" "delete" }}
      {{- $rules = append $rules (set $rule "verbs" .) }}
    {{- end }}
  {{- end }}
  {{- $_ := set $object "rules" $rules }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- else }}
---
{{ include "windlass.rbac" . }}
{{- end }}
