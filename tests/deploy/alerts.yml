# Unit tests for `promtool test rules`. In each, the instance `bad` deserves the alert and the others don't.
rule_files:
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 30s

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="lookup", instance="bad"}', values: 1 1 0x40 }
      - { series: 'up{job="lookup", instance="restarted"}', values: 1 1 0 1x40 }
      - { series: 'up{job="lookup", instance="never-started"}', values: 0x40 }
    alert_rule_test:
      - { alertname: LookupDown, eval_time: 3m }
      - alertname: LookupDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, job: lookup, instance: bad }
            exp_annotations: { summary: bad has stopped answering. }
      - { alertname: LookupAbsent, eval_time: 40m }

  - interval: 1m
    input_series:
      - { series: 'up{job="lookup", instance="bad"}', values: 0x40 }
    alert_rule_test:
      - { alertname: LookupAbsent, eval_time: 25m }
      - alertname: LookupAbsent
        eval_time: 31m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No server is up. }

  - interval: 10s
    input_series:
      - series: 'lookup_http_requests_total{instance="bad", model_name="m", route="/health", status="503"}'
        values: 1+1x60
      - series: 'lookup_http_requests_total{instance="drained", model_name="m", route="/health", status="503"}'
        values: _x12 1 2 3
      - series: 'lookup_http_requests_total{instance="good", model_name="m", route="/health", status="200"}'
        values: 1+1x60
    alert_rule_test:
      - { alertname: LookupUnhealthy, eval_time: 2m }
      - alertname: LookupUnhealthy
        eval_time: 5m30s
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad, model_name: m }
            exp_annotations: { summary: bad fails its health checks. Restart it. }

  - interval: 1m
    input_series:
      - { series: 'lookup_request_success_total{instance="bad", model_name="m", finished_reason="error"}', values: 0+10x20 }
      - { series: 'lookup_request_success_total{instance="bad", model_name="m", finished_reason="stop"}', values: 0+90x20 }
      - { series: 'lookup_request_success_total{instance="good", model_name="m", finished_reason="error"}', values: 0+1x20 }
      - { series: 'lookup_request_success_total{instance="good", model_name="m", finished_reason="abort"}', values: 0+99x20 }
      - { series: 'lookup_request_success_total{instance="idle", model_name="m", finished_reason="error"}', values: 3x20 }
    alert_rule_test:
      - { alertname: LookupRequestsFailing, eval_time: 4m }
      - alertname: LookupRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad, model_name: m }
            exp_annotations: { summary: 10% of the requests on bad fail. Its log has the cause. }

  - interval: 1m
    input_series:
      - { series: 'lookup_admission_rejections_total{instance="bad", model_name="m"}', values: 0+1x20 }
      - { series: 'lookup_admission_rejections_total{instance="one-burst", model_name="m"}', values: 0 50x20 }
      - { series: 'lookup_num_preemptions_total{instance="bad", model_name="m"}', values: 0+1x20 }
      - { series: 'lookup_num_preemptions_total{instance="one-burst", model_name="m"}', values: 0 50x20 }
    alert_rule_test:
      - { alertname: LookupQueueFull, eval_time: 4m }
      - { alertname: LookupKvCacheFull, eval_time: 4m }
      - alertname: LookupQueueFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad, model_name: m }
            exp_annotations: { summary: bad refuses requests because its queue is full. Add a replica. }
      - alertname: LookupKvCacheFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad, model_name: m }
            exp_annotations:
              summary: bad recomputes requests for lack of KV slots. Raise --kv-cache-gib or lower --max-num-seqs.

  - interval: 1m
    input_series:
      - { series: 'lookup_request_queue_time_seconds_bucket{instance="bad", model_name="m", le="10.0"}', values: 0+90x20 }
      - { series: 'lookup_request_queue_time_seconds_bucket{instance="bad", model_name="m", le="15.0"}', values: 0+100x20 }
      - { series: 'lookup_request_queue_time_seconds_bucket{instance="bad", model_name="m", le="+Inf"}', values: 0+100x20 }
      - { series: 'lookup_request_queue_time_seconds_bucket{instance="good", model_name="m", le="10.0"}', values: 0+98x20 }
      - { series: 'lookup_request_queue_time_seconds_bucket{instance="good", model_name="m", le="15.0"}', values: 0+100x20 }
      - { series: 'lookup_request_queue_time_seconds_bucket{instance="good", model_name="m", le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - { alertname: LookupQueueSlow, eval_time: 9m }
      - alertname: LookupQueueSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad, model_name: m }
            exp_annotations:
              summary: One request in twenty waits over 10 seconds for admission on bad. Add a replica.

  - interval: 1m
    input_series:
      - { series: 'lookup_model_up{instance="one", model_name="dead"}', values: 1 1 0x8 }
      - { series: 'lookup_model_up{instance="one", model_name="alive"}', values: 1x10 }
    alert_rule_test:
      - { alertname: LookupModelDown, eval_time: 2m }
      - alertname: LookupModelDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: one, model_name: dead }
            exp_annotations: { summary: dead has died on one. Restart the server. }
