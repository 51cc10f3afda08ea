# With these values the chart monitors jobs that already exist. A key without a comment is Kubernetes's own.

# The start of every object's name. Empty: from the release's name.
fullnameOverride: ""

image:
  # Required for a job: your training image, with `torchrun` and your code. Without `distobsImage` it must have distobs too.
  repository: ""
  # Required with the repository, unless there is a digest.
  tag: ""
  # Pins the image, as in `sha256:...`.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, for both images.
  pullSecrets: []

# What `docker build .` makes of the project. The job's Pods copy distobs from it, and an aggregator runs it.
distobsImage:
  repository: ""
  # Required with the repository, unless there is a digest.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent

# The port of the agents and the aggregator.
port: 26000

# `auto`, `token` or `none`. With `token` the monitors send the token too.
auth: auto

token:
  # A Secret that holds the token. Empty: one is generated, and kept across upgrades.
  existingSecret: ""
  # The token's key in that Secret.
  key: token

tls:
  # A Secret with `tls.crt` and `tls.key`. With it, the agents, the aggregator, probes and monitors speak only HTTPS.
  existingSecret: ""
  # The key of a private authority in that Secret, such as `ca.crt`. Empty: only that one certificate is trusted.
  caKey: ""
  # A DNS name in the certificate, which Prometheus and the chart's test check.
  serverName: distobs

# Settings of the job and the aggregator, such as `{hang_after: 300, run_id: llama}`.
# `extra_metrics: false` leaves out the series that no dashboard or alert reads.
settings: {}

# Variables of the job and the aggregator, as in a Pod: `DISTOBS_WEBHOOK` from a Secret, or more `OTEL_*`.
env: []

job:
  # Run a job: an Indexed Job of `torchrun`.
  enabled: false
  # Required. More options of torchrun, then the script and its arguments. Strings, passed on unchanged.
  args: []
  # The number of Pods.
  nodes: 1
  # Ranks in each Pod. `auto`: one for each GPU, or one.
  processesPerNode: auto
  # GPUs for each Pod.
  gpus: 0
  # Their resource's name.
  gpuResource: nvidia.com/gpu
  resources: {}
  # The limit of `/dev/shm`. What is used counts as the Pod's memory.
  shmSize: 8Gi
  # The port of torchrun's rendezvous.
  masterPort: 29500
  # Use the machine's network, as some InfiniBand set-ups need. The restricted level forbids it.
  hostNetwork: false
  # Failed Pods to replace. One fault fails every Pod, so a restart takes `job.nodes` of them.
  backoffLimit: 0
  # Time for torchrun's shutdown, the post-mortem and a last scrape.
  terminationGracePeriodSeconds: 75
  # Empty: the image's.
  workingDir: ""
  # As in a Pod. These win over `env` and the chart's own.
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  # More labels on the Job, such as a queue's.
  labels: {}
  # More labels on its Pods.
  podLabels: {}
  # Annotations on its Pods.
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  # As in a Pod. Its API token is not mounted.
  serviceAccountName: ""

aggregator:
  # Run `distobs serve`, which outlives the job's Pods. This release's job then reports to it.
  enabled: false
  resources:
    requests:
      cpu: 100m
      memory: 256Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

storage:
  # Make a claim of this size for incidents and dumps. Uninstalling keeps it. With no claim, they go with their Pod.
  size: ""
  # That claim's class. Empty: the cluster's default.
  className: ""
  # All Pods mount the claim, so `ReadWriteOnce` serves only if they share a machine.
  accessMode: ReadWriteMany
  # Use this claim instead.
  existingClaim: ""

otlp:
  # A collector for traces and logs, such as `http://collector:4318`.
  endpoint: ""
  # Or `grpc`.
  protocol: http/protobuf
  # Send metrics too. Leave it off if they reach the store that Prometheus fills.
  metrics: false
  # A Secret whose key `headers` holds `name=value,...`.
  headersSecret: ""

serviceMonitor:
  # Scrape the aggregator. `auto`: if the release has Pods, and the cluster the CRD.
  enabled: auto

podMonitor:
  # Scrape each agent. `auto`: if there is no ServiceMonitor, and the cluster has the CRD.
  enabled: auto
  # The labels of existing jobs' Pods. Empty: `distobs/scrape: "true"`.
  matchLabels: {}
  # Where those are. Empty: anywhere.
  namespaces: []

scrapeAnnotations:
  # `prometheus.io/*` annotations on the aggregator's Service. `auto`: if there is no monitor.
  enabled: auto

monitoring:
  # Labels by which Prometheus selects monitors and rules, such as `{release: kube-prometheus-stack}`.
  labels: {}
  # Keep it below the `linger` setting, or a job's end is missed.
  intervalSeconds: 15
  # Cut to the interval.
  timeoutSeconds: 10
  # `job` leaves out the series of each rank, which the per-rank dashboards need.
  level: rank
  # Prometheus drops a whole scrape that has more samples. 0: no limit.
  sampleLimit: 0
  honorLabels: false
  relabelings: []
  metricRelabelings: []

rules:
  # Alerts and recording rules: a PrometheusRule, or a ConfigMap without that CRD. `auto`: if the release has no Pods.
  enabled: auto
  # The address under which the project's `docs/` is served, for the runbook links. Empty: Prometheus's external label `distobs_docs_url`.
  docsUrl: ""

dashboards:
  # A ConfigMap for each dashboard. `auto`: if the release has no Pods.
  enabled: auto
  # The labels that Grafana's sidecar looks for.
  labels:
    grafana_dashboard: "1"
  # Such as the sidecar's folder annotation.
  annotations: {}

ingress:
  # An Ingress to the aggregator. Links to the pages then lead there.
  enabled: false
  # Required for it.
  host: ""
  # Empty: the cluster's default.
  className: ""
  # The Secret with its certificate.
  tlsSecret: ""
  # For its controller.
  annotations: {}

networkPolicy:
  # Let only the release's Pods reach one another, and `networkPolicy.from` reach `port`.
  enabled: false
  # Peers, as in a NetworkPolicy. The default is the release's namespace: add Prometheus.
  from:
  - podSelector: {}

# As in a Pod. The default meets the restricted level.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

# As in a container. The default also makes the root file system read-only.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop:
    - ALL
