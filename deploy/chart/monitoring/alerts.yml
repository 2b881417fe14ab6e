groups:
  - name: paceline
    rules:
      - alert: PacelineQueueGrowing
        expr: min_over_time(paceline_requests_waiting[5m]) > 0 and deriv(paceline_requests_waiting[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} keeps growing."
          description: "Add a replica, or refuse what cannot be served in time with --on-overload reject."

      - alert: PacelineTargetMissed
        expr: |
          rate(paceline_requests_on_target_total[10m])
            / sum without (outcome) (rate(paceline_requests_total{outcome=~"stop|length|tool_calls"}[10m])) < 0.95
          and paceline_ttft_target_seconds + paceline_user_tokens_per_second_target > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Under 95% of the replies of {{ $labels.instance }} are on target."
          description: "The diagnosis in its /stats names the cause."

      - alert: PacelineKvCacheFull
        expr: |
          avg_over_time(paceline_kv_cache_usage_ratio[5m]) > 0.9
          and (paceline_requests_waiting > 0 or rate(paceline_preemptions_total[5m]) > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} wait for KV blocks."
          description: "Add a replica, or make room with --kv-cache-dtype fp8 or --quantization."

      - alert: PacelineGpuIdle
        expr: |
          rate(paceline_busy_seconds_total[30m]) < 0.05
          and on (job, instance) paceline_info{device=~"cuda.*"}
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The GPU of {{ $labels.instance }} works under 5% of the time."
          description: "Fewer replicas would do."

      - alert: PacelineEngineStuck
        expr: |
          min_over_time(paceline_requests_running[1m]) + min_over_time(paceline_requests_waiting[1m]) > 0
          and increase(paceline_step_seconds_count[1m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has requests, and ends no step."
          description: "It will fail them and exit after --step-timeout. Look at its log and its GPU."

      - alert: PacelineRequestsFailing
        expr: increase(paceline_requests_total{outcome="error"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} keep ending in errors."
          description: "Its request log has their ids."

      - alert: PacelineDown
        expr: up == 0 and on (job, instance) max_over_time(paceline_info[1h])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} no longer answers scrapes."
          description: "Look at its log."
