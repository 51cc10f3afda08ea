# Needs recording.yaml. Ranks and causes are annotations, not labels: a label that changed would start a second alert.
groups:
  - name: distobs.alerts
    rules:
      - alert: DistobsJobHung
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="hang", severity="critical"})
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: Run {{ $labels.run_id }} is hung, or its ranks are out of step.
          description: &culprits >-
            {{- $found := printf "run_rank:distobs_fault:info{namespace=%q, run_id=%q, fault=%q}" $labels.namespace $labels.run_id $labels.fault -}}
            {{- $ranks := printf "group by (rank) (%s)" $found | query | sortByLabel "rank" -}}
            {{- $list := "" -}}
            {{- range $digits := args "^.$" "^..$" "^...$" "^....$" "^.{5,}$" -}}
              {{- range $ranks }}{{ if match $digits .Labels.rank }}{{ $list = print $list ", " .Labels.rank }}{{ end }}{{ end -}}
            {{- end -}}
            {{- if $list }}Rank{{ if gt (len $ranks) 1 }}s{{ end }}{{ slice $list 1 }}{{ else }}Unknown rank{{ end }}:
            {{- range $i, $each := printf "group by (kind, cause) (%s)" $found | query | sortByLabel "cause" -}}
              {{- if $i }},{{ end }} {{ .Labels.kind }}{{ with .Labels.cause }} ({{ . }}){{ end -}}
            {{- end }}.
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsjobhung"

      - alert: DistobsJobHung
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="hang", severity="warning"})
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.run_id }} may be hung.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsjobhung"

      - alert: DistobsRankDied
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="rank_died"})
        for: 1m  # The wait lets a launcher restart the job.
        labels:
          severity: critical
        annotations:
          summary: A rank of run {{ $labels.run_id }} has died.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsrankdied"

      - alert: DistobsNodeUnreachable
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="node_unreachable", severity="critical"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Run {{ $labels.run_id }} has lost a node.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsnodeunreachable"

      - alert: DistobsNodeUnreachable
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="node_unreachable", severity="warning"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A node of run {{ $labels.run_id }} does not report.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsnodeunreachable"

      - alert: DistobsNonFiniteValues
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="non_finite"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Run {{ $labels.run_id }} computes NaN or infinite values.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsnonfinitevalues"

      - alert: DistobsReplicasDiverged
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="replica_divergence"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The replicas of run {{ $labels.run_id }} have different weights.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsreplicasdiverged"

      - alert: DistobsGpuFault
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="gpu_fault", severity="critical"})
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: A GPU has failed, and has stopped run {{ $labels.run_id }}.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsgpufault"

      - alert: DistobsGpuFault
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="gpu_fault", severity="warning"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A GPU of run {{ $labels.run_id }} reports a fault.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsgpufault"

      - alert: DistobsNotLearning
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="not_learning", severity="critical"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Run {{ $labels.run_id }} takes steps and learns nothing.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsnotlearning"

      - alert: DistobsNotLearning
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="not_learning", severity="warning"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.run_id }} may be learning nothing.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsnotlearning"

      - alert: DistobsLossSpike
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="loss_spike"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The loss or gradient norm of run {{ $labels.run_id }} rose above its usual range.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobslossspike"

      - alert: DistobsDuplicateData
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="duplicate_data"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.run_id }} reads the same data twice.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsduplicatedata"

      - alert: DistobsJobSlowed
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="job_slowed"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.run_id }} is slower than it was.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsjobslowed"

      - alert: DistobsStraggler
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="straggler"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A slow rank holds up run {{ $labels.run_id }}.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsstraggler"

      - alert: DistobsMemoryRunningOut
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="memory_growth"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The memory of run {{ $labels.run_id }} grows towards its limit.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsmemoryrunningout"

      - alert: DistobsRecompileStorm
        expr: group by (namespace, run_id, fault) (run_rank:distobs_fault:info{fault="recompile_storm"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.run_id }} keeps recompiling.
          description: *culprits
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsrecompilestorm"

      - alert: DistobsJobVanished
        expr: |
          group by (namespace, run_id) (run:distobs_job:silent)
          unless on (namespace, run_id) run_rank:distobs_finding:grave
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.run_id }} has gone silent without ending.
          description: The aggregator, which is on rank 0's node unless it is `distobs serve`, was killed or cannot be scraped.
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsjobvanished"

      - alert: DistobsJobKeepsRestarting
        # Across targets, as each attempt may have new Pods. From the count now, as a run's name may be used again.
        expr: |
          max by (namespace, run_id) (last_over_time(distobs_restarts_total[2m]))
            - min by (namespace, run_id) (min_over_time(distobs_restarts_total[1h])) >= 3
          and on (namespace, run_id) run:distobs_job_state:scraped_at{state!~"finished|cancelled"}
          unless on (namespace, run_id) (
            ALERTS{alertname=~"Distobs(JobHung|RankDied|GpuFault|NodeUnreachable|JobVanished)", alertstate="firing"}
            or run:distobs_job_state:scraped_at < time() - 2 * 60
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Run {{ $labels.run_id }} keeps restarting.
          description: It has been restarted {{ $value }} times in an hour.
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsjobkeepsrestarting"

      - alert: DistobsFetchesFailing
        expr: |
          sum by (namespace, run_id) (run_reason:distobs_fetch_failures:rate5m{reason!="dead"}) > 0
          and on (namespace, run_id) run:distobs_job:active
          unless on (namespace, run_id) run_rank:distobs_finding:scraped_at{kind=~"node_unreachable|rank_missing|rank_stuck"}
        for: 10m  # Longer than the rate's window, so that a single failure does not count.
        labels:
          severity: warning
        annotations:
          summary: distobs cannot fetch from some ranks of run {{ $labels.run_id }}.
          description: >-
            {{- $run := printf "namespace=%q, run_id=%q" $labels.namespace $labels.run_id -}}
            Failing with:
            {{- range $i, $each := printf "run_reason:distobs_fetch_failures:rate5m{%s, reason!='dead'} > 0" $run | query | sortByLabel "reason" -}}
              {{- if $i }},{{ end }} {{ .Labels.reason -}}
            {{- end }}.
            {{- range $i, $each := printf "topk(32, group by (rank) (min_over_time(distobs_rank_up{%s}[5m]) == 0))" $run | query | sortByLabel "rank" -}}
              {{- if $i }},{{ else }} Ranks not seen:{{ end }} {{ .Labels.rank -}}
            {{- end }}
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobsfetchesfailing"

      - alert: DistobsTelemetryDropped
        expr: |
          sum by (namespace, run_id) (run_signal_reason:distobs_otlp_dropped:rate5m) > 0
          and on (namespace, run_id) run:distobs_job:active
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: OTLP data of run {{ $labels.run_id }} is being dropped.
          description: >-
            Dropping:
            {{- range $i, $each := printf "run_signal_reason:distobs_otlp_dropped:rate5m{namespace=%q, run_id=%q} > 0" $labels.namespace $labels.run_id | query | sortByLabel "reason" | sortByLabel "signal" -}}
              {{- if $i }},{{ end }} {{ .Labels.signal }} ({{ .Labels.reason }})
            {{- end }}.
          runbook_url: "{{ $externalLabels.distobs_docs_url }}docs/alerts.md#distobstelemetrydropped"
