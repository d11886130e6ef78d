{{- /* Roles for people, bound to nobody: one for `windlass pause` and `resume`, one for `retry`. */}}
{{- if and .Values.machines.enabled (not .Values.dryRun) }}
{{- range $order := list "pause" "retry" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "windlass.name" $ }}-{{ $order }}
  labels:
    {{- include "windlass.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [windlass-{{ $order }}]
    verbs: [get, create, patch]
  # To find the daemon's namespace, and to see it confirm.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [windlass-state]
    verbs: [get, list]
  # To catch a misspelt pool.
  - apiGroups: [karpenter.sh]
    resources: [nodepools]
    verbs: [get]
{{- end }}
{{- end }}
