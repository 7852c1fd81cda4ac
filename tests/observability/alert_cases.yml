# For `promtool test rules`. Ten good minutes are followed by ten bad ones, and then by silence.
rule_files: [../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'sluiceway_stuck{instance="well"}', values: 0x10 1x9 }
      - { series: 'sluiceway_stuck{instance="cut off"}', values: 1x20 }
      - { series: 'sluiceway_queue_oldest_seconds{priority="high"}', values: 1x10 90x9 }
      - { series: 'sluiceway_queue_oldest_seconds{priority="low"}', values: 9000x20 }
      - { series: 'sluiceway_workers{state="sick"}', values: 0x10 1x9 }
      - { series: 'sluiceway_workers{state="healthy"}', values: 2x20 0x10 } # As `serve` goes on saying.
      - { series: 'sluiceway_breaker_open{provider="main"}', values: 0x10 1x9 }
      - { series: 'sluiceway_budget_used_usd{period="day"}', values: 50x10 95x9 }
      - { series: 'sluiceway_budget_limit_usd{period="day"}', values: 100x20 }
      - { series: 'sluiceway_http_requests_total{status="200"}', values: 0+100x20 }
      - { series: 'sluiceway_http_requests_total{status="503"}', values: 0x10 50+50x9 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 10m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="SluicewayIsStuck"}', value: 1 }
          - { labels: '{alertname="SluicewayHighJobsWait"}', value: 1 }
          - { labels: '{alertname="SluicewayWorkerIsSick"}', value: 1 }
          - { labels: '{alertname="SluicewayProviderIsDown"}', value: 1 }
          - { labels: '{alertname="SluicewayBudgetIsNearlySpent"}', value: 1 }
          - { labels: '{alertname="SluicewayApiFails"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="SluicewayHasNoWorker"}', value: 1 }
