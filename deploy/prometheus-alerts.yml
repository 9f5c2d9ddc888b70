# Alert rules for Comporta's /metrics. List this file under `rule_files` in prometheus.yml.
# Every gateway of a store reports the counts of the whole fleet, so the rules take `max` across instances.
# Give each store a job of its own.
groups:
  - name: comporta
    rules:
      - record: job_route:comporta_admitted:rate5m
        expr: max by (job, route) (rate(comporta_admitted_total[5m]))

      - record: job_route_cause:comporta_refused:rate5m
        expr: max by (job, route, cause, status, stage) (rate(comporta_refused_total[5m]))

      - record: job:comporta_requests:rate5m
        expr: |
          sum by (job) (
            job_route:comporta_admitted:rate5m or job_route_cause:comporta_refused:rate5m{stage="admission"}
          )

      - alert: ComportaMetricsMissing
        expr: absent(comporta_store_up)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Comporta's metrics are not being scraped, so no other rule can fire.

      - alert: ComportaStoreDown
        expr: comporta_store_up == 0 unless comporta_local_limits == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The store does not answer, so requests get 503.

      - alert: ComportaLocalLimits
        expr: comporta_local_limits == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The store does not answer. Each worker counts limits alone, and new API keys get 503.

      - alert: ComportaFailing
        expr: |
          sum by (job) (job_route_cause:comporta_refused:rate5m{status=~"5.."})
            / job:comporta_requests:rate5m > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Comporta answers over 5% of requests with a 5xx. `comporta why` shows the causes.

      - alert: ComportaLimitingMany
        expr: |
          sum by (job) (job_route_cause:comporta_refused:rate5m{status="429"})
            / job:comporta_requests:rate5m > 0.25
          and job:comporta_requests:rate5m > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over a quarter of requests get 429. `comporta why` shows whose.

      # The counter appears with its first count, which `increase` would miss.
      - alert: ComportaOutcomeUnknown
        expr: |
          max by (job, route) (comporta_refused_total{cause="outcome_unknown"})
            > (
              max by (job, route) (last_over_time(comporta_refused_total{cause="outcome_unknown"}[1h] offset 15m))
              or 0 * max by (job, route) (comporta_admitted_total offset 15m)
            )
        labels: { severity: warning }
        annotations:
          summary: A caller of {{ $labels.route }} cannot learn whether its work was done. See `comporta idempotency`.
