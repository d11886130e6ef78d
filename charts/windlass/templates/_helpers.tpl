{{/* Short enough to be a Service's name with -autoscaler after it. */}}
{{- define "windlass.name" -}}
{{ ternary .Release.Name (printf "%s-windlass" .Release.Name) (contains "windlass" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "windlass.selector" -}}
app.kubernetes.io/name: windlass
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* After `helm upgrade --reuse-values`, a value that the older chart lacked has no default: hence `dig`. */}}
{{- define "windlass.serviceAccount" -}}
{{- $name := dig "serviceAccount" "name" "" .Values.AsMap }}
{{- if not (or $name (dig "serviceAccount" "create" true .Values.AsMap)) }}{{ fail "serviceAccount.create=false needs serviceAccount.name" }}{{ end }}
{{- $name | default (include "windlass.name" .) | quote }}
{{- end }}

{{- define "windlass.labels" -}}
{{ include "windlass.labelsWith" (list . dict) }}
{{- end }}

{{/* Takes (list $ labels). These outrank commonLabels, and neither may change the selector. */}}
{{- define "windlass.labelsWith" -}}
{{- $root := index . 0 }}
{{- $labels := dict "app.kubernetes.io/version" $root.Chart.AppVersion "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- range $more := list $root.Values.commonLabels (index . 1) }}
  {{- range $key, $value := $more }}{{ $_ := set $labels $key $value }}{{ end }}
{{- end }}
{{- range $key, $value := include "windlass.selector" $root | fromYaml }}
  {{- if ne (dig $key $value $labels) $value }}{{ fail (printf "the label %s selects windlass's pods, and cannot be changed" $key) }}{{ end }}
  {{- $_ := set $labels $key $value }}
{{- end }}
{{- toYaml $labels }}
{{- end }}

{{/* The metadata of an object in the release's namespace. */}}
{{- define "windlass.metadata" -}}
{{ include "windlass.metadataWith" (list . dict) }}
{{- end }}

{{/* The same with more labels. Takes (list $ labels). */}}
{{- define "windlass.metadataWith" -}}
name: {{ include "windlass.name" (first .) }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "windlass.labelsWith" . | nindent 2 }}
{{- end }}

{{/* Refuses an unknown name, and offers the known ones that begin most alike. Takes (list path name known what). */}}
{{- define "windlass.known" -}}
{{- $name := index . 1 }}
{{- $known := index . 2 }}
{{- if not (has $name $known) }}
  {{- $alike := $known }}
  {{- range $length := until (len $name) }}
    {{- $closer := list }}
    {{- range $alike }}{{ if hasPrefix (trunc (add1 $length | int) $name) . }}{{ $closer = append $closer . }}{{ end }}{{ end }}
    {{- $alike = $closer | default $alike }}
  {{- end }}
  {{- $hint := ternary (printf " Did you mean %s?" (join " or " (sortAlpha $alike))) "" (has (len $alike) (list 1 2 3)) }}
  {{- fail (printf "%s.%s is not %s.%s" (first .) $name (last .) $hint) }}
{{- end }}
{{- end }}

{{/* Binds the ServiceAccount to a role. Takes (list $ kind name namespace). */}}
{{- define "windlass.binding" -}}
{{- $root := index . 0 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index . 1 }}Binding
metadata:
  name: {{ index . 2 }}
  {{- with index . 3 }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "windlass.labels" $root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 1 }}, name: {{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "windlass.serviceAccount" $root }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
