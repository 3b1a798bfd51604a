apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "raft-host.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "raft-host.labels" . | nindent 4 }}
spec:
  # Any two hosts may be two of some shard's three voters.
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "raft-host.selector" . | nindent 6 }}
