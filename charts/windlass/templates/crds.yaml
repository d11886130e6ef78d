{{- /* The CRDs are templates because Helm never upgrades those in crds/. Deleting a CRD would delete every pool, class and claim: hence `keep`. */}}
{{- if .Values.crds.install }}
{{- range splitList "\n---\n" (.Files.Get "files/crds.yaml") }}
{{- $crd := fromYaml . }}
{{- if and $crd.kind (ternary $.Values.agentPools $.Values.machines (eq $crd.spec.names.kind "AgentPool")).enabled }}
{{- /* Karpenter or cluster-autoscaler may have installed these two. Then theirs stay. */}}
{{- $installed := and (has $crd.spec.names.kind (list "NodeOverlay" "CapacityBuffer")) (lookup $crd.apiVersion $crd.kind "" $crd.metadata.name) }}
{{- if or (not $installed) (eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $installed) $.Release.Name) }}
---
{{ merge $crd (dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep") "labels" ($.Values.commonLabels | default dict))) | toYaml }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
