{{- /* Kubernetes does this only for ServiceAccounts in kube-system. Without it a renewal queues behind windlass's own writes, and a busy API server costs the leader its Lease. */}}
{{- if and .Values.lease.flowSchema (not .Values.dryRun) }}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ include "windlass.name" . }}-lease
  labels:
    {{- include "windlass.labels" . | nindent 4 }}
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 200
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: {{ include "windlass.serviceAccount" . }}, namespace: {{ .Release.Namespace | quote }}}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: [get, create, update]
          namespaces: [{{ .Values.lease.namespace | quote }}]
{{- end }}
