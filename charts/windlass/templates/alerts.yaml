{{- /* Never through tpl, which would evaluate the alerts' own templates. */}}
{{- $text := .Files.Get "files/rules.yaml" }}
{{- $chosen := .Values.prometheusRule.alerts | default dict }}
{{- if or .Values.prometheusRule.enabled $chosen }}

{{- /* The rules have <Alert.name> in place of each threshold. */}}
{{- $defaults := (fromYaml $text).thresholds }}
{{- range $alert, $own := $chosen }}
  {{- include "windlass.known" (list "prometheusRule.alerts" $alert (keys $defaults) "an alert in docs/alerts.md") }}
  {{- $path := printf "prometheusRule.alerts.%s.thresholds" $alert }}
  {{- $thresholds := get $defaults $alert }}
  {{- range $name, $value := $own.thresholds }}
    {{- include "windlass.known" (list $path $name (keys $thresholds) "a threshold of that alert") }}
    {{- $default := get $thresholds $name }}
    {{- $value = ternary $value (toJson $value) (kindIs "string" $value) }}
    {{- $form := list "^[1-9][0-9]*(\\.[0-9]+)?$" "a number of 1 or more" }}
    {{- if kindIs "string" $default }}
      {{- $form = list "^[1-9][0-9]{0,5}[smhd]$" "a duration in one unit" }}
    {{- else if lt (float64 $default) 1.0 }}
      {{- $form = list "^0\\.[0-9]+$" "a fraction below 1" }}
    {{- end }}
    {{- if not (regexMatch (first $form) $value) }}
      {{- fail (printf "%s.%s must be %s, such as %v" $path $name (last $form) $default) }}
    {{- end }}
    {{- $_ := set $thresholds $name $value }}
  {{- end }}
{{- end }}
{{- range $alert, $thresholds := $defaults }}
  {{- range $name, $value := $thresholds }}
    {{- $value = toString $value }}
    {{- $blank := printf "<%s.%s>" $alert $name }}
    {{- with get (dict "s" 1 "m" 60 "h" 3600 "d" 86400) (trunc -1 $value) }}
      {{- $text = replace (printf "seconds(%s)" $blank) (mul . (regexFind "[0-9]+" $value) | toString) $text }}
    {{- end }}
    {{- $text = replace $blank $value $text }}
  {{- end }}
{{- end }}

{{- with .Values.prometheusRule }}
{{- $groups := list }}
{{- $settings := . }}
{{- range $group := (fromYaml $text).groups }}
  {{- $rules := list }}
  {{- range $rule := $group.rules }}
    {{- $own := get $chosen ($rule.alert | default "") | default dict }}
    {{- if $rule.alert }}
      {{- range $labels := list $settings.alertLabels $own.labels }}
        {{- range $key, $value := $labels }}{{ $_ := set $rule.labels $key $value }}{{ end }}
      {{- end }}
      {{- with $own.for }}{{ $_ := set $rule "for" . }}{{ end }}
      {{- $links := $rule.annotations }}
      {{- with $settings.repositoryUrl }}{{ $_ := set $links "runbook_url" (print (trimSuffix "/" .) "/" $links.runbook_url) }}{{ end }}
      {{- with $settings.grafanaUrl }}{{ $_ := set $links "dashboard_url" (print (trimSuffix "/" .) $links.dashboard_url) }}{{ end }}
    {{- end }}
    {{- if dig "enabled" true $own }}{{ $rules = append $rules $rule }}{{ end }}
  {{- end }}
  {{- if $rules }}{{ $groups = append $groups (set $group "rules" $rules) }}{{ end }}
{{- end }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "windlass.metadataWith" (list $ .labels) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
