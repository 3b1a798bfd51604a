{{- $name := include "raft-host.name" . }}
{{- $domain := include "raft-host.peersDomain" . }}
{{- if and .Release.IsInstall (gt (int .Values.founders) (int .Values.replicas)) }}
{{- fail "founders cannot be more than replicas" }}
{{- end }}
{{- $founders := list }}
{{- $contacts := list }}
{{- range until (int .Values.founders) }}
{{- $address := printf "%s-%d.%s:7600" $name . $domain }}
{{- $founders = append $founders (printf "%s-%d=%s" $name . $address) }}
{{- $contacts = append $contacts $address }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "raft-host.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ $name }}-peers
  # No founder is ready until all of them run.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "raft-host.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "raft-host.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      # The variables that describe a service named raft-host would be taken for settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.stopWaitSeconds 30 }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          {{- if .Values.separateNodes }}
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "raft-host.selector" . | nindent 18 }}
          {{- else }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "raft-host.selector" . | nindent 20 }}
          {{- end }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: {{ .Values.zones.whenUnsatisfiable }}
          labelSelector:
            matchLabels: {{- include "raft-host.selector" . | nindent 14 }}
      containers:
        - name: raft-host
          image: {{ printf "%s:%s" .Values.image.repository (required "set image.tag" .Values.image.tag) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/local/bin/raft-host]
          args:
            - serve
            - --name=$(POD_NAME)
            - --zone=$(POD_ZONE)
            - --dir=/var/lib/raft-host/data
            - --key-file=/etc/raft-host/key/cluster.key
            - --listen=:7600
            - --advertise=$(POD_NAME).{{ $domain }}:7600
            - --bootstrap={{ join "," $founders }}
            - --join={{ join "," $contacts }}
            - --api=:7400
            - --api-advertise=$(POD_NAME).{{ $domain }}:7400
            - --api-cert=/etc/raft-host/tls/tls.crt
            - --api-key=/etc/raft-host/tls/tls.key
            - --api-tokens=/etc/raft-host/tokens/tokens
            {{- if .Values.redis.enabled }}
            - --redis=:6379
            - --redis-advertise=$(POD_NAME).{{ $domain }}:6379
            {{- end }}
            - --log-json
            {{- range $flag, $value := .Values.settings }}
            {{- /* Helm reads a whole number as a float, and would print a large one with an exponent. */}}
            - {{ printf "--%s=%v" $flag (ternary (int64 $value) $value (kindIs "float64" $value)) | replace "$" "$$" | quote }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_ZONE
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['{{ .Values.zones.label }}']"}}
            # These let the commands that run in the pod ask its own host, without changing anything.
            - name: RAFT_HOST_ENDPOINTS
              value: $(POD_NAME).{{ $domain }}:7400
            - name: RAFT_HOST_CA
              value: /etc/raft-host/tls/ca.crt
            - name: RAFT_HOST_TOKEN_FILE
              value: /etc/raft-host/tokens/monitor
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: peers, containerPort: 7600, protocol: {{ include "raft-host.peerProtocol" . }}}
            - {name: api, containerPort: 7400}
            {{- if .Values.redis.enabled }}
            - {name: redis, containerPort: 6379}
            {{- end }}
          # The port answers only once the log has been read, which may take minutes.
          startupProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
            terminationGracePeriodSeconds: 30
          # Neither of these depends on the other hosts, so the loss of a quorum restarts no pod.
          livenessProbe:
            httpGet: {path: /healthz, port: api, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
            # A host that does not answer cannot tell the hook below that it may stop.
            terminationGracePeriodSeconds: 30
          readinessProbe:
            httpGet: {path: /readyz, port: api, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
          # A pod is ready before its replicas have caught up, so the next to stop waits for that.
          lifecycle:
            preStop:
              exec:
                command: [/usr/local/bin/raft-host, host, can-stop, --wait, --timeout={{ .Values.stopWaitSeconds }}s]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/raft-host}
            - {name: key, mountPath: /etc/raft-host/key, readOnly: true}
            - {name: tls, mountPath: /etc/raft-host/tls, readOnly: true}
            - {name: tokens, mountPath: /etc/raft-host/tokens, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: {{ include "raft-host.keySecret" . }}, defaultMode: 0440}
        - name: tls
          secret: {secretName: {{ include "raft-host.certificateSecret" . }}, defaultMode: 0440}
        - name: tokens
          secret:
            secretName: {{ include "raft-host.tokensSecret" . }}
            defaultMode: 0440
            items: [{key: tokens, path: tokens}, {key: monitor, path: monitor}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
