# docs/reference/kubernetes.md explains these.

image:
  # Required. Build it from the Dockerfile.
  repository: ""
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Either name a Secret with the keys postgres-dsn, cluster-key and admin-token, or give their values.
secrets:
  existing: ""
  postgresDsn: ""
  clusterKey: ""
  adminToken: ""
  # Variables for every server, such as AWS_ACCESS_KEY_ID and model keys.
  env: {}
  # Existing Secrets with more of them.
  envFrom: []

# snapshots.s3 of ax.yaml. The bucket is required.
s3:
  bucket: ""

tls:
  # A Secret of type kubernetes.io/tls.
  secretName: ""
  # Serve plain HTTP instead, for a proxy or a mesh that ends TLS. Tokens are still required.
  insecure: false

# More of ax.yaml. Its auth.tokens and auth.roles are added to the admin's.
config: {}

logFormat: json

service:
  type: ClusterIP
  port: 8494
  annotations: {}

serviceAccount:
  # For a cloud role that opens the bucket. ax itself never calls Kubernetes.
  annotations: {}

api:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  # AX_HOME: the cache of the bucket, which is sized to fit the sizeLimit.
  storage:
    emptyDir: {sizeLimit: 12Gi}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 6
    cpuUtilization: 70
    metrics: []
  maxUnavailable: 1
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  replicas: 2
  # How a worker gets the unmasked /proc that sandboxes need: userNamespace, privileged or runtimeClass.
  access: userNamespace
  # Gives sandboxes 65,536 users. With userNamespace, the kubelet also needs userNamespaces.idsPerPod: 131072.
  # Without that, or with false, they have a single id.
  idRange: true
  # Such as kata.
  runtimeClassName: ""
  # The limits are also the capacity that a worker offers to Tasks.
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {cpu: "4", memory: 4Gi}
  # AX_HOME: the cache, images and live workspaces. It needs a local file system with extended attributes.
  # The caches take at most half of the sizeLimit.
  storage:
    emptyDir: {sizeLimit: 60Gi}
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 20
    cpuUtilization: 70
    # More metrics for the autoscaler, such as ax_queue_depth from an adapter.
    metrics: []
  maxUnavailable: 1
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Alerts and scraping, for the Prometheus Operator.
monitoring:
  # Installs alerts.yaml as a PrometheusRule.
  enabled: false
  # The labels by which your Prometheus selects rules and monitors.
  labels: {}
  # A Secret whose key `token` is a viewer's of all atespaces. With it, a PodMonitor scrapes every server.
  tokenSecret: ""
  # The PodMonitor's tlsConfig. Pods are scraped by their addresses, so it needs a serverName.
  tlsConfig: {}

networkPolicy:
  enabled: true
  # Peers that may reach the API. Empty means anybody.
  apiFrom: []
  # Peers that may reach every server's /metrics.
  metricsFrom: []
  # If set, servers reach only each other and what these rules allow.
  egress: []
