# Prometheus alert rules. Every worker and server reports the same figures for the pool, hence `max`.
groups:
  - name: sluiceway
    rules:
      - alert: SluicewayHasNoWorker
        # Leave this rule out if workers scale to zero.
        expr: absent(sluiceway_workers{state="healthy"} > 0)
        for: 2m
        labels: { severity: page }
        annotations:
          summary: No healthy worker is reported.

      - alert: SluicewayIsStuck
        # `min`, because one worker that is cut off from a server says so too.
        expr: min(sluiceway_stuck) == 1
        for: 1m
        labels: { severity: page }
        annotations:
          summary: Work that could run does not move. `sluiceway status` names the likely cause.

      - alert: SluicewayHighJobsWait
        expr: max(sluiceway_queue_oldest_seconds{priority="high"}) > 60
        for: 2m
        labels: { severity: page }
        annotations:
          summary: A high job has waited for {{ $value | humanizeDuration }}.

      - alert: SluicewayWorkerIsSick
        expr: max(sluiceway_workers{state="sick"}) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: A worker cannot reach a server, and takes no jobs.

      - alert: SluicewayProviderIsDown
        expr: max by (provider) (sluiceway_breaker_open) == 1
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: The breaker of {{ $labels.provider }} is open.

      - alert: SluicewayBudgetIsNearlySpent
        expr: >
          max by (period) (sluiceway_budget_used_usd)
          / max by (period) (sluiceway_budget_limit_usd) > 0.9
        labels: { severity: ticket }
        annotations:
          summary: The {{ $labels.period }}'s budget is {{ $value | humanizePercentage }} used.

      - alert: SluicewayApiFails
        expr: >
          sum(rate(sluiceway_http_requests_total{status=~"5.."}[5m]))
          / sum(rate(sluiceway_http_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: page }
        annotations:
          summary: The HTTP API fails {{ $value | humanizePercentage }} of its requests.
