groups:
  - name: lookup
    rules:
      - alert: LookupDown
        expr: up{job="lookup"} == 0 and max_over_time(up{job="lookup"}[1d]) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has stopped answering."

      # LookupDown misses a server that never started. The wait allows for its first download.
      - alert: LookupAbsent
        expr: absent(up{job="lookup"} == 1)
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: No server is up.

      # A server whose engine has died still answers scrapes. The wait outlasts a drain.
      - alert: LookupUnhealthy
        expr: sum by (instance, model_name) (rate(lookup_http_requests_total{route="/health", status="503"}[2m])) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} fails its health checks. Restart it."

      # A server with several models outlives one that dies, and still passes its health checks.
      - alert: LookupModelDown
        expr: min by (instance, model_name) (lookup_model_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model_name }} has died on {{ $labels.instance }}. Restart the server."

      - alert: LookupRequestsFailing
        expr: |
          sum by (instance, model_name) (rate(lookup_request_success_total{finished_reason="error"}[5m]))
            / sum by (instance, model_name) (rate(lookup_request_success_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests on {{ $labels.instance }} fail. Its log has the cause."

      - alert: LookupQueueFull
        expr: sum by (instance, model_name) (rate(lookup_admission_rejections_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses requests because its queue is full. Add a replica."

      # The wait in the queue, and not the time to the first token, which is long on a CPU at the best of times.
      - alert: LookupQueueSlow
        expr: |
          histogram_quantile(0.95, sum by (instance, model_name, le) (rate(lookup_request_queue_time_seconds_bucket[5m])))
            > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in twenty waits over 10 seconds for admission on {{ $labels.instance }}. Add a replica."

      - alert: LookupKvCacheFull
        expr: sum by (instance, model_name) (rate(lookup_num_preemptions_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} recomputes requests for lack of KV slots. Raise --kv-cache-gib or lower --max-num-seqs."
