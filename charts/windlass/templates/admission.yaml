{{- if include "windlass.reserves" . }}
{{- $name := include "windlass.name" . }}
# The right to patch pods would otherwise let windlass change any pod's image.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "windlass.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: by-windlass
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
  variables:
    - {name: before, expression: dyn(oldObject)}
    - {name: after, expression: dyn(object)}
  validations:
    - message: windlass may change nothing of a pod but its tolerations
      expression: >-
        ["spec", "metadata"].all(part,
          [variables.before[part], variables.after[part]].all(fields, fields.all(field,
            field in ["tolerations", "managedFields", "generation"] ||
            (field in variables.before[part] && field in variables.after[part] &&
              variables.before[part][field] == variables.after[part][field]))))
    - message: windlass may add no toleration but that for a reservation
      expression: >-
        !has(object.spec.tolerations) || object.spec.tolerations.all(toleration,
          (has(toleration.key) && toleration.key == "windlass.dev/reserved") ||
          (has(oldObject.spec.tolerations) && toleration in oldObject.spec.tolerations))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "windlass.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
