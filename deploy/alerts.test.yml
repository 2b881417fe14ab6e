# promtool test rules deploy/alerts.test.yml
# Each alert must fire for the instance `bad`, not too early, and for no other.
rule_files: [chart/monitoring/alerts.yml]
evaluation_interval: 15s
tests:
  - name: PacelineQueueGrowing
    interval: 15s
    input_series:
      - {series: 'paceline_requests_waiting{instance="bad"}', values: 1+1x60}
      - {series: 'paceline_requests_waiting{instance="shrinking"}', values: 99-1x60}
      - {series: 'paceline_requests_waiting{instance="empty"}', values: 0x60}
    alert_rule_test:
      - {alertname: PacelineQueueGrowing, eval_time: 4m, exp_alerts: []}
      - alertname: PacelineQueueGrowing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "The queue of bad keeps growing."
              description: "Add a replica, or refuse what cannot be served in time with --on-overload reject."

  - name: PacelineTargetMissed
    interval: 15s
    input_series:
      - {series: 'paceline_requests_total{instance="bad",outcome="stop"}', values: 0+100x60}
      - {series: 'paceline_requests_on_target_total{instance="bad"}', values: 0+90x60}
      - {series: 'paceline_ttft_target_seconds{instance="bad"}', values: 0x60}
      - {series: 'paceline_user_tokens_per_second_target{instance="bad"}', values: 30x60}
      - {series: 'paceline_requests_total{instance="good",outcome="stop"}', values: 0+100x60}
      - {series: 'paceline_requests_total{instance="good",outcome="cancelled"}', values: 0+100x60}
      - {series: 'paceline_requests_on_target_total{instance="good"}', values: 0+99x60}
      - {series: 'paceline_ttft_target_seconds{instance="good"}', values: 1x60}
      - {series: 'paceline_user_tokens_per_second_target{instance="good"}', values: 0x60}
      - {series: 'paceline_requests_total{instance="no-target",outcome="stop"}', values: 0+100x60}
      - {series: 'paceline_requests_on_target_total{instance="no-target"}', values: 0x60}
      - {series: 'paceline_ttft_target_seconds{instance="no-target"}', values: 0x60}
      - {series: 'paceline_user_tokens_per_second_target{instance="no-target"}', values: 0x60}
    alert_rule_test:
      - {alertname: PacelineTargetMissed, eval_time: 9m, exp_alerts: []}
      - alertname: PacelineTargetMissed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Under 95% of the replies of bad are on target."
              description: "The diagnosis in its /stats names the cause."

  - name: PacelineKvCacheFull
    interval: 15s
    input_series:
      - {series: 'paceline_kv_cache_usage_ratio{instance="bad"}', values: 0.95x60}
      - {series: 'paceline_preemptions_total{instance="bad"}', values: 0+1x60}
      - {series: 'paceline_kv_cache_usage_ratio{instance="just-enough"}', values: 0.95x60}
      - {series: 'paceline_preemptions_total{instance="just-enough"}', values: 0x60}
      - {series: 'paceline_kv_cache_usage_ratio{instance="few-slots"}', values: 0.5x60}
      - {series: 'paceline_requests_waiting{instance="few-slots"}', values: 9x60}
    alert_rule_test:
      - {alertname: PacelineKvCacheFull, eval_time: 4m, exp_alerts: []}
      - alertname: PacelineKvCacheFull
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: "Requests to bad wait for KV blocks."
              description: "Add a replica, or make room with --kv-cache-dtype fp8 or --quantization."

  - name: PacelineGpuIdle
    interval: 15s
    input_series:
      - {series: 'paceline_busy_seconds_total{instance="bad"}', values: 0+0.1x200}
      - {series: 'paceline_info{instance="bad",device="cuda:0"}', values: 1x200}
      - {series: 'paceline_busy_seconds_total{instance="busy"}', values: 0+10x200}
      - {series: 'paceline_info{instance="busy",device="cuda:0"}', values: 1x200}
      - {series: 'paceline_busy_seconds_total{instance="cpu"}', values: 0x200}
      - {series: 'paceline_info{instance="cpu",device="cpu"}', values: 1x200}
    alert_rule_test:
      - {alertname: PacelineGpuIdle, eval_time: 29m, exp_alerts: []}
      - alertname: PacelineGpuIdle
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: bad, severity: info}
            exp_annotations:
              summary: "The GPU of bad works under 5% of the time."
              description: "Fewer replicas would do."

  - name: PacelineEngineStuck
    interval: 15s
    input_series:
      - {series: 'paceline_requests_running{instance="bad"}', values: 3x60}
      - {series: 'paceline_requests_waiting{instance="bad"}', values: 0x60}
      - {series: 'paceline_step_seconds_count{instance="bad"}', values: 0+10x20 200x40}
      - {series: 'paceline_requests_running{instance="busy"}', values: 3x60}
      - {series: 'paceline_requests_waiting{instance="busy"}', values: 0x60}
      - {series: 'paceline_step_seconds_count{instance="busy"}', values: 0+1x60}
      - {series: 'paceline_requests_running{instance="idle"}', values: 0x60}
      - {series: 'paceline_requests_waiting{instance="idle"}', values: 0x60}
      - {series: 'paceline_step_seconds_count{instance="idle"}', values: 200x60}
    alert_rule_test:
      - {alertname: PacelineEngineStuck, eval_time: 5m, exp_alerts: []}
      - alertname: PacelineEngineStuck
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "bad has requests, and ends no step."
              description: "It will fail them and exit after --step-timeout. Look at its log and its GPU."

  - name: PacelineRequestsFailing
    interval: 15s
    input_series:
      - {series: 'paceline_requests_total{instance="bad",outcome="error"}', values: 0+1x60}
      - {series: 'paceline_requests_total{instance="once",outcome="error"}', values: 0 1x59}
      - {series: 'paceline_requests_total{instance="once",outcome="rejected"}', values: 0+1x60}
    alert_rule_test:
      - {alertname: PacelineRequestsFailing, eval_time: 9m, exp_alerts: []}
      - alertname: PacelineRequestsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning, outcome: error}
            exp_annotations:
              summary: "Requests to bad keep ending in errors."
              description: "Its request log has their ids."

  - name: PacelineDown
    interval: 15s
    input_series:
      - {series: 'up{instance="bad"}', values: 1x20 0x40}
      - {series: 'paceline_info{instance="bad"}', values: 1x20}
      - {series: 'up{instance="good"}', values: 1x60}
      - {series: 'paceline_info{instance="good"}', values: 1x60}
      - {series: 'up{instance="another-program"}', values: 0x60}
    alert_rule_test:
      - {alertname: PacelineDown, eval_time: 9m, exp_alerts: []}
      - alertname: PacelineDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: "bad no longer answers scrapes."
              description: "Look at its log."
