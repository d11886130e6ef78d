{{- with .Values.podDisruptionBudget | default (dict "enabled" true) }}
{{- if dig "enabled" true . }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "windlass.metadata" $ | nindent 2 }}
spec:
  {{- /* Zero is a value, so only null counts as unset. */}}
  {{- if kindIs "invalid" .minAvailable }}
  maxUnavailable: {{ ternary 1 .maxUnavailable (kindIs "invalid" .maxUnavailable) | toJson }}
  {{- else if kindIs "invalid" .maxUnavailable }}
  minAvailable: {{ toJson .minAvailable }}
  {{- else }}
    {{- fail "set only one of podDisruptionBudget.minAvailable and podDisruptionBudget.maxUnavailable" }}
  {{- end }}
  unhealthyPodEvictionPolicy: {{ .unhealthyPodEvictionPolicy | default "AlwaysAllow" }}
  selector:
    matchLabels:
      {{- include "windlass.selector" $ | nindent 6 }}
{{- end }}
{{- end }}
