# This gives each pod a DNS name, from before it is ready, since founders must find one another first.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "raft-host.name" . }}-peers
  namespace: {{ .Release.Namespace }}
  labels: {{- include "raft-host.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "raft-host.selector" . | nindent 4 }}
  ports:
    - {name: peers, port: 7600, protocol: {{ include "raft-host.peerProtocol" . }}}
    - {name: api, port: 7400}
---
# Clients begin here, and then go to each key's leader by its pod's name.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "raft-host.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "raft-host.labels" . | nindent 4 }}
spec:
  selector: {{- include "raft-host.selector" . | nindent 4 }}
  ports:
    - {name: api, port: 7400}
    {{- if .Values.redis.enabled }}
    - {name: redis, port: 6379}
    {{- end }}
