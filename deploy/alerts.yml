groups:
  - name: poiformer
    rules:
      - alert: PoiformerNoWorker
        expr: (sum(poiformer_ready) or vector(0)) < 1
        for: 5m
        labels: {severity: page}
        annotations: {summary: No worker is reading stays. They remain in Kafka until the topic's retention expires.}
      - alert: PoiformerWorkerNotReady
        expr: poiformer_ready < 1
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} is still restoring, or cannot reach Kafka. See its log."}
      - alert: PoiformerFallingBehind
        expr: sum(poiformer_lag_records) > 100000
        for: 15m
        labels: {severity: page}
        annotations: {summary: "Stays arrive faster than they are read. Add workers, up to --partitions."}
      - alert: PoiformerInputLost
        expr: sum(max_over_time(poiformer_trimmed_offsets_total[1h])) > 0
        labels: {severity: page}
        annotations: {summary: Kafka deleted stays before they were read. Send them again and restart the worker. A new group on an old topic also triggers this.}
      - alert: PoiformerFinalVisitsLate
        expr: max(poiformer_oldest_pending_age_seconds - poiformer_finalize_after_seconds) > 600
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: Stays are past --finalize-after. Timeouts are deferred while any input partition lags.}
      - alert: PoiformerManyRejections
        expr: sum(rate(poiformer_rejections_total[10m])) / (sum(rate(poiformer_records_total[10m])) + 0.01) > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: Over 1% of the input is rejected. The rejected topic has the reasons.}
      - alert: PoiformerSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(poiformer_latency_seconds_bucket[10m]))) > 5
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: Provisional visits take over five seconds.}
      - alert: PoiformerModelRefused
        expr: increase(poiformer_model_reload_failures_total[1h]) > 0
        labels: {severity: ticket}
        annotations: {summary: A new model failed to load. The worker serves the previous one until it restarts.}
      - alert: PoiformerCatalogueMisses
        expr: >-
          sum(rate(poiformer_visits_total{outcome="no_poi"}[1h])) / sum(rate(poiformer_visits_total[1h])) > 0.9
        for: 6h
        labels: {severity: ticket}
        annotations: {summary: Nearly all stays are at no catalogued place. Check the catalogue's area and the coordinates.}
      - alert: PoiformerFeedLooksWrong
        expr: max by (code) (poiformer_feed_warning) > 0
        for: 1h
        labels: {severity: ticket}
        annotations: {summary: "Drift detection reports {{ $labels.code }}. A worker's log gives the likely cause."}
