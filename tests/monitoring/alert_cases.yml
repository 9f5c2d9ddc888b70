# For `promtool test rules`. Each case lists every alert that fires.
rule_files: [../../deploy/prometheus-alerts.yml]
tests:
  - name: a healthy API, with an old lost outcome and a gap in its counters
    interval: 1m
    input_series:
      - { series: 'comporta_store_up{job="c"}', values: 1x60 }
      - { series: 'comporta_admitted_total{job="c",route="*"}', values: 0+600x60 }
      - series: 'comporta_refused_total{job="c",route="*",cause="account_limit",status="429",stage="admission"}'
        values: 0+60x60
      - series: 'comporta_refused_total{job="c",route="*",cause="outcome_unknown",status="500",stage="late"}'
        values: 3x20 _x15 3x24
    promql_expr_test:
      - { expr: ALERTS, eval_time: 45m, exp_samples: [] }

  - name: nothing is scraped
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="ComportaMetricsMissing"}', value: 1 }]

  - name: an outage, with and without local limits
    interval: 1m
    input_series:
      - { series: 'comporta_store_up{job="refuse"}', values: 1 0x5 }
      - { series: 'comporta_local_limits{job="refuse"}', values: 0x6 }
      - { series: 'comporta_store_up{job="local"}', values: 1 0x5 }
      - { series: 'comporta_local_limits{job="local"}', values: 0 1x5 }
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="ComportaStoreDown",job="refuse"}', value: 1 }
          - { labels: '{alertname="ComportaLocalLimits",job="local"}', value: 1 }

  - name: failures and 429s, which two gateways report
    interval: 1m
    input_series:
      - { series: 'comporta_store_up{job="c"}', values: 1x30 }
      - { series: 'comporta_admitted_total{job="c",instance="a",route="*"}', values: 0+300x30 }
      - { series: 'comporta_admitted_total{job="c",instance="b",route="*"}', values: 0+300x30 }
      - series: 'comporta_refused_total{job="c",instance="a",route="*",cause="account_limit",status="429",stage="admission"}'
        values: 0+300x30
      - series: 'comporta_refused_total{job="c",instance="a",route="*",cause="upstream_timeout",status="504",stage="late"}'
        values: 0+60x30
    promql_expr_test:
      - expr: round(job:comporta_requests:rate5m)
        eval_time: 25m
        exp_samples: [{ labels: '{job="c"}', value: 10 }]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="ComportaFailing"}', value: 1 }
          - { labels: '{alertname="ComportaLimitingMany"}', value: 1 }

  - name: the first lost outcome
    interval: 1m
    input_series:
      - { series: 'comporta_store_up{job="c"}', values: 1x60 }
      - { series: 'comporta_admitted_total{job="c",route="POST /a"}', values: 0+600x60 }
      - series: 'comporta_refused_total{job="c",route="POST /a",cause="outcome_unknown",status="500",stage="late"}'
        values: _x20 1x40
    promql_expr_test:
      - expr: count by (alertname, route) (ALERTS{alertstate="firing"})
        eval_time: 22m
        exp_samples: [{ labels: '{alertname="ComportaOutcomeUnknown",route="POST /a"}', value: 1 }]
      - { expr: ALERTS, eval_time: 40m, exp_samples: [] }
