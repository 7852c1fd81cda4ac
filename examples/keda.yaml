# Scales a Deployment of workers with KEDA. See "Scaling out and in" in docs/deploying.md.
# Prometheus has to scrape `serve`, which reports the backlog while there is no worker.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: sluiceway-worker
spec:
  scaleTargetRef:
    name: sluiceway-worker
  minReplicaCount: 0
  maxReplicaCount: 10
  pollingInterval: 10
  cooldownPeriod: 300
  triggers:
    # A worker for every 80 jobs that run or that need only a slot. Each worker has 100 slots.
    # Jobs that wait for quota or for a budget do not count, since more workers would not help.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: >-
          sum(max by (priority) (sluiceway_running_jobs))
          + max(sluiceway_waiting_jobs{reason="turn"})
        threshold: "80"
        ignoreNullValues: "false" # No figures is an error, and not a reason to stop the workers.
    # One worker while any job waits or any batch is open, since it is workers that wake jobs,
    # enforce deadlines and collect batches.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: >-
          clamp_max(max(sluiceway_queue_depth) + (max(sluiceway_batches_open) or vector(0)), 1)
        threshold: "1"
        ignoreNullValues: "false"
