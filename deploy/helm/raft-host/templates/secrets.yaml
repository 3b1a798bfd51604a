{{- /* Each secret is made once. An upgrade keeps what the cluster has, with any edits. */ -}}
{{- $name := include "raft-host.name" . }}
{{- $namespace := .Release.Namespace }}

{{- if not .Values.secrets.clusterKey }}
{{- $secret := include "raft-host.keySecret" . }}
---
{{ include "raft-host.secretHead" (dict "name" $secret "root" .) }}
data:
{{- with (lookup "v1" "Secret" $namespace $secret).data }}
  {{- toYaml . | nindent 2 }}
{{- else }}
  cluster.key: {{ randBytes 32 | sha256sum | b64enc }}
{{- end }}
{{- end }}

{{- if not .Values.secrets.certificate }}
{{- $secret := include "raft-host.certificateSecret" . }}
---
{{ include "raft-host.secretHead" (dict "name" $secret "root" .) }}
type: kubernetes.io/tls
data:
{{- with (lookup "v1" "Secret" $namespace $secret).data }}
  {{- toYaml . | nindent 2 }}
{{- else }}
  {{- $service := printf "%s.%s.svc" $name $namespace }}
  {{- $names := list (print "*." (include "raft-host.peersDomain" .)) $name (print $name "." $namespace) $service (print $service "." .Values.clusterDomain) "localhost" }}
  {{- $authority := genCAWithKey "raft-host authority" 825 (genPrivateKey "ecdsa") }}
  {{- $certificate := genSignedCertWithKey $name (list "127.0.0.1") $names 825 $authority (genPrivateKey "ecdsa") }}
  ca.crt: {{ $authority.Cert | b64enc }}
  tls.crt: {{ $certificate.Cert | b64enc }}
  tls.key: {{ $certificate.Key | b64enc }}
{{- end }}
{{- end }}

{{- if not .Values.secrets.tokens }}
{{- $secret := include "raft-host.tokensSecret" . }}
---
{{ include "raft-host.secretHead" (dict "name" $secret "root" .) }}
data:
{{- with (lookup "v1" "Secret" $namespace $secret).data }}
  {{- toYaml . | nindent 2 }}
{{- else }}
  {{- $admin := randAlphaNum 40 }}
  {{- $monitor := randAlphaNum 40 }}
  admin: {{ $admin | b64enc }}
  monitor: {{ $monitor | b64enc }}
  tokens: {{ printf "admin %s name=operator\nmonitor %s name=monitoring\n" $admin $monitor | b64enc }}
{{- end }}
{{- end }}
