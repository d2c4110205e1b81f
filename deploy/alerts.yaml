# Prometheus alert rules. docs/operations.md describes the response to each alert.
groups:
  - name: toprank
    rules:
      - alert: ToprankDown
        expr: up{job="toprank"} == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped"}
      - alert: ToprankNotReady
        expr: toprank_ready == 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot serve ranks"}
      - alert: ToprankStoreUnavailable
        expr: rate(toprank_refusals_total{code="store_unavailable"}[1m]) > 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot write to its store"}
      - alert: ToprankOverloaded
        expr: rate(toprank_refusals_total{code="overloaded"}[5m]) > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} is refusing requests because it is overloaded"}
      - alert: ToprankInternalErrors
        expr: increase(toprank_refusals_total{code="internal"}[10m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} answered with a 500"}
      - alert: ToprankScoresSlowToShow
        expr: histogram_quantile(0.99, rate(toprank_submit_to_visible_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Scores take over a second to be ranked on {{ $labels.instance }}"}
      - alert: ToprankFeedLag
        expr: toprank_feed_lag_seconds > 5
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} is behind its store"}
      - alert: ToprankKafkaLag
        expr: max(toprank_kafka_lag_messages) > 100000
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: The Kafka consumer lag is high}
      - alert: ToprankKafkaUnreachable
        expr: toprank_kafka_lag_messages < 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot read its offsets from Kafka"}
      - alert: ToprankKafkaGap
        expr: toprank_kafka_gaps_total > 0
        labels: {severity: page}
        annotations: {summary: Kafka deleted scores before they were read}
      - alert: ToprankClosingDelayed
        expr: min(toprank_closing_delay_seconds) > 120
        for: 2m
        labels: {severity: page}
        annotations: {summary: Periods cannot close}
      - alert: ToprankWebhooksFailing
        expr: sum(increase(toprank_webhook_failures_total[30m])) > 5 or sum(increase(toprank_webhooks_abandoned_total[30m])) > 0
        labels: {severity: ticket}
        annotations: {summary: A board's webhook keeps failing}
      - alert: ToprankJobsFailing
        expr: increase(toprank_job_failures_total[10m]) > 5
        labels: {severity: ticket}
        annotations: {summary: "A background job keeps failing on {{ $labels.instance }}"}
      - alert: ToprankErasureUnfinished
        expr: toprank_erasure_failed == 1 or toprank_erasure_pending_seconds > 86400
        labels: {severity: ticket}
        annotations: {summary: "The files of {{ $labels.instance }} still hold an erased player"}
      - alert: ToprankVerifyFaults
        expr: increase(toprank_verify_faults_total[1h]) > 0
        labels: {severity: ticket}
        annotations: {summary: "History, standings and index were found to differ"}
