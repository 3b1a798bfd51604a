# The number of hosts. Read "Scaling down" in docs/kubernetes.md before you lower it.
replicas: 3

# How many of the first hosts found the cluster. It cannot change afterwards.
founders: 3

image:
  # Build the image from deploy/Dockerfile, and push it where your nodes can pull it.
  repository: raft-host
  # There is no default, so that an upgrade is always one that you asked for.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More flags of "raft-host serve", without their dashes. For example: {shards: 64}.
settings: {}

# More variables, as in a container's spec. For example: [{name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector:4318"}].
env: []

redis:
  enabled: false

# Each secret is made at the first install, unless you name one of your own.
secrets:
  # It must have the entry cluster.key.
  clusterKey: ""
  # It must have tls.crt, tls.key and ca.crt, as cert-manager writes them.
  certificate: ""
  # It must have tokens, which is the hosts' token file, and monitor, one of its tokens with that role.
  tokens: ""

storage:
  size: 20Gi
  className: ""

# A host keeps within its container's limit of memory.
resources:
  requests: {cpu: "1", memory: 2Gi}
  limits: {memory: 2Gi}

zones:
  # The pod's label that gives a host its zone. Kubernetes copies this one from the node since 1.35.
  label: topology.kubernetes.io/zone
  # DoNotSchedule leaves a pod pending rather than let one zone have too many.
  whenUnsatisfiable: ScheduleAnyway

# With true, no two hosts share a node. With false, that is only preferred.
separateNodes: true
nodeSelector: {}
tolerations: []
podAnnotations: {}

# How long a pod that is to stop waits until the other hosts can do without it.
stopWaitSeconds: 300

clusterDomain: cluster.local
