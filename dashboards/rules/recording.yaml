# A run is a namespace (where there is one) and a run_id. Other target labels are dropped, so that a run stays one run
# when its aggregator moves or two monitors scrape it. Each rule of the first group reads those above it.
groups:
  - name: distobs.faults
    rules:
      # Each run's latest state. The value is the time of that scrape. A job's end is in one scrape only, which may fall
      # between two evaluations: the subquery finds it, and the rule then keeps its own result for 15 minutes.
      # A job that `distobs serve` goes on showing after its ranks have gone is dropped after the same time.
      - record: run:distobs_job_state:scraped_at
        expr: |
          topk by (namespace, run_id) (1,
            max by (namespace, run_id, state) (
              max_over_time((timestamp(distobs_job_state) and distobs_job_state == 1)[2m:1s])
              or last_over_time(run:distobs_job_state:scraped_at[15m])
            )
          ) > time() - 15 * 60
          unless on (namespace, run_id) (
            max by (namespace, run_id) (max_over_time(distobs_ranks_up[15m])) == 0
            and min by (namespace, run_id) (last_over_time(distobs_ranks_up[1h] offset 15m)) == 0
          )

      # The findings of that same scrape. OTLP needs the further conditions: a store may turn the end of a series into
      # a 0, and the Collector's exporter goes on serving one whose end it was not told.
      - record: run_rank:distobs_finding:scraped_at
        expr: |
          max by (namespace, run_id, kind, cause, severity, rank) (
            max_over_time((
              timestamp(distobs_finding) and distobs_finding == 1
              unless ignoring (kind, cause, severity, rank, status) distobs_job_status{status="healthy"} == 1
            )[2m:1s])
            or last_over_time(run_rank:distobs_finding:scraped_at[15m])
          )
          >= on (namespace, run_id) group_left () run:distobs_job_state:scraped_at

      # What has stopped a job or spoilt its results. A wait counts once it is critical or the job has failed in it.
      - record: run_rank:distobs_finding:grave
        expr: |
          group by (namespace, run_id, kind, cause, rank) (
            run_rank:distobs_finding:scraped_at{severity="critical"}
            and on (namespace, run_id) run:distobs_job_state:scraped_at{state!~"finished|cancelled"}
            or
            run_rank:distobs_finding:scraped_at{kind!~"straggler|memory_growth|recompile_storm|gpu_fault|job_slowed|loss_spike|duplicate_data|environment_mismatch", kind!="not_learning"}
            and on (namespace, run_id) run:distobs_job_state:scraped_at{state="failed"}
          )

      # Runs that go on and have nothing grave. Only these get warnings.
      - record: run:distobs_job:active
        expr: |
          group by (namespace, run_id) (run:distobs_job_state:scraped_at{state=~"starting|running"} > time() - 2 * 60)
          unless on (namespace, run_id) run_rank:distobs_finding:grave

      # The culprits that alerts name: grave findings, failures without a finding, silent nodes, the stops that never
      # become critical, trends, and a job that may not be learning. The last two are kept for 2 minutes, since a
      # checkpoint hides them. The kinds of hang share one `fault`, as one may replace another.
      - record: run_rank:distobs_fault:info
        expr: |
          label_replace(
            label_replace(
              label_replace(
                run_rank:distobs_finding:grave
                or on (namespace, run_id) label_replace(
                  group by (namespace, run_id) (run:distobs_job_state:scraped_at{state="failed"}),
                  "kind", "rank_died", "", ""
                ),
                "severity", "critical", "", ""
              )
              or group by (namespace, run_id, kind, cause, severity, rank) (
                run_rank:distobs_finding:scraped_at{kind="node_unreachable", severity="warning"}
                or run_rank:distobs_finding:scraped_at{kind=~"collective_mismatch|job_stalled", cause!~"transport|input|io|blocked|rendezvous"}
                or max_over_time(distobs_finding{kind="not_learning", severity="warning"}[2m]) == 1
                or max_over_time(distobs_finding{kind=~"straggler|memory_growth|recompile_storm|gpu_fault|job_slowed|loss_spike|duplicate_data"}[2m]) == 1
              ) and on (namespace, run_id) run:distobs_job:active,
              "fault", "$1", "kind", "(.+)"
            ),
            "fault", "hang", "kind", "collective_mismatch|deadlock|rank_stuck|rank_missing|job_stalled"
          )

      # When this Prometheus came back from a pause, in which it may have missed a job's end.
      - record: prometheus:distobs_rules:evaluated_at
        expr: vector(time())
      - record: prometheus:distobs_rules:resumed_at
        expr: |
          prometheus:distobs_rules:evaluated_at
          and idelta(prometheus:distobs_rules:evaluated_at[1h])
            > idelta(prometheus:distobs_rules:evaluated_at[1h] offset 1s) + 15

      # Runs that went silent while Prometheus was watching. It is only the target that is lost if another agent still
      # reaches the aggregator, and an aggregator rightly leaves with its own ranks, though other nodes may go on.
      - record: run:distobs_job:silent
        expr: |
          group by (namespace, run_id, state) (
            run:distobs_job_state:scraped_at{state=~"starting|running"}
            unless run:distobs_job_state:scraped_at < scalar(max(max_over_time(prometheus:distobs_rules:resumed_at[15m])))
          )
          unless on (namespace, run_id) distobs_job_state
          unless on (namespace, run_id) distobs_aggregator_connected == 1
          unless on (namespace, run_id) (
            max by (namespace, run_id) (last_over_time(distobs_rank_up{rank="0"}[15m])) == 0
            and max by (namespace, run_id) (last_over_time(distobs_failed_ranks[15m])) == 0
          )

  - name: distobs.rates
    rules:
      - record: run:distobs_samples:rate5m
        expr: sum by (namespace, run_id) (max by (namespace, run_id, rank) (rate(distobs_samples_total[5m])))
      - record: run:distobs_steps:rate5m
        expr: max by (namespace, run_id) (rate(distobs_steps_total[5m]))
      - record: run_cause:distobs_lost_seconds:rate5m
        expr: max by (namespace, run_id, cause) (rate(distobs_lost_seconds_total[5m]))
      - record: run_reason:distobs_fetch_failures:rate5m
        expr: sum by (namespace, run_id, reason) (max by (namespace, run_id, endpoint, reason) (rate(distobs_fetch_failures_total[5m])))
      - record: run_signal_reason:distobs_otlp_dropped:rate5m
        expr: sum by (namespace, run_id, signal, reason) (max by (namespace, run_id, agent, signal, reason) (rate(distobs_otlp_dropped_total[5m])))
