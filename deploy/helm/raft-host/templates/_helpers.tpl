{{/* A StatefulSet's name leaves room for the suffixes of its pods and their labels. */}}
{{- define "raft-host.name" -}}
{{- if gt (len .Release.Name) 45 }}{{ fail "the release's name must have at most 45 characters" }}{{ end -}}
{{ .Release.Name }}
{{- end }}

{{/* A pod's DNS name is its own name, a dot, and this. */}}
{{- define "raft-host.peersDomain" -}}
{{ include "raft-host.name" . }}-peers.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "raft-host.selector" -}}
app.kubernetes.io/name: raft-host
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "raft-host.labels" -}}
{{ include "raft-host.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "raft-host.keySecret" -}}
{{ .Values.secrets.clusterKey | default (print (include "raft-host.name" .) "-key") }}
{{- end }}

{{- define "raft-host.certificateSecret" -}}
{{ .Values.secrets.certificate | default (print (include "raft-host.name" .) "-tls") }}
{{- end }}

{{- define "raft-host.tokensSecret" -}}
{{ .Values.secrets.tokens | default (print (include "raft-host.name" .) "-tokens") }}
{{- end }}

{{/* The setting "transport" chooses the protocol of the peers' port. */}}
{{- define "raft-host.peerProtocol" -}}
{{ if eq (lower (get .Values.settings "transport" | toString)) "tcp" }}TCP{{ else }}UDP{{ end }}
{{- end }}

{{/* The start of a secret that the chart makes. It outlives the release, as the volumes do. */}}
{{- define "raft-host.secretHead" -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "raft-host.labels" .root | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
{{- end }}
