groups:
  - name: tidegate
    rules:
      - alert: TidegateRoleDown
        expr: up{job=~"gateway|journal|manager|executor"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.job }} at {{ $labels.instance }} does not answer."

      - alert: TidegateJournalHasNoLeader
        expr: absent(tidegate_journal_is_leader == 1)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No record, job or durable call is accepted. Bring back a majority of the journal's nodes.

      - alert: TidegateJournalElectsOften
        expr: max(changes(tidegate_journal_term[10m])) > 5
        labels: {severity: warning}
        annotations:
          summary: The journal keeps changing its leader. Check the network and the disks of its nodes.

      - alert: TidegateJournalSyncsSlowly
        expr: histogram_quantile(0.99, rate(tidegate_journal_sync_duration_seconds_bucket[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} takes {{ $value | humanizeDuration }} to sync."

      - alert: TidegateJournalDiskFills
        expr: tidegate_journal_disk_free_bytes < 1024 ^ 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize1024 }}B free, and appends stop at its reserve."

      - alert: TidegateNoActiveManager
        expr: absent(tidegate_manager_active == 1)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No job or durable call is accepted or started. Check the resource managers and the journal.

      - alert: TidegateQuotaNearlyFull
        expr: tidegate_manager_quota_used > 0.8 * tidegate_manager_quota_limit
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The quota {{ $labels.quota }}{{ with $labels.backend }} of {{ . }}{{ end }} is over 80% full. `tidegate status` says what to do."

      - alert: TidegateWorkIsRefused
        expr: tidegate_manager_refusing > 0
        labels: {severity: critical}
        annotations:
          summary: Jobs or durable calls are refused or held at a limit. `tidegate status` names it, and says what to do.

      - alert: TidegateJobMemoryNearlyFull
        expr: tidegate_manager_job_memory_bytes > 0.8 * tidegate_manager_job_memory_limit_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Unfinished jobs take over 80% of the resource manager's --job-memory.

      - alert: TidegateStoredWorkLost
        expr: tidegate_manager_lost_records > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} stored jobs or calls were lost to damage. Check the journal's disk."

      - alert: TidegateNoExecutor
        expr: absent(tidegate_executor_registered == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Jobs and durable calls wait, because no executor is registered.

      - alert: TidegateBackendDown
        expr: tidegate_gateway_healthy_replicas == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The back end {{ $labels.backend }} has no healthy replica."

      - alert: TidegateConfigurationRefused
        expr: tidegate_gateway_config_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses its configuration file, and would not start with it. `tidegate status` says why."

      # With the label `state`, the alert would end just as a stale file expires, and begin anew.
      - alert: TidegateKeyFileUnusable
        expr: sum without (state) (tidegate_unusable_files) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use a file of tokens, keys or certificates. Its log names the file."

      - alert: TidegateIssuerKeysStale
        expr: tidegate_gateway_failing_jwks_urls{state="stale"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot fetch an issuer's keys, and its last ones will expire."

      - alert: TidegateIssuerKeysExpired
        expr: tidegate_gateway_failing_jwks_urls{state="expired"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no keys of an issuer, and refuses its tokens."

      - alert: TidegateCallsFail
        expr: |
          sum by (service) (rate(tidegate_gateway_calls_total{code=~"UNKNOWN|DEADLINE_EXCEEDED|INTERNAL|UNAVAILABLE|DATA_LOSS"}[5m]))
            / sum by (service) (rate(tidegate_gateway_calls_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.service }} fail."

      # The codes are those of a server's faults. A refusal, such as a declined card, is an answer like any other.
      # A code's series begins at its first delivery, and increase() misses all that came before the first scrape. So
      # a series that is younger than the window counts in full. To a Prometheus that has just started, all are.
      - alert: TidegateDeliveriesFailing
        expr: |
          (
            sum by (backend, service, method) (
              (
                tidegate_gateway_deliveries_total{code=~"UNKNOWN|DEADLINE_EXCEEDED|UNIMPLEMENTED|INTERNAL|UNAVAILABLE|DATA_LOSS"}
                  unless tidegate_gateway_deliveries_total offset 5m
              )
              or increase(tidegate_gateway_deliveries_total{code=~"UNKNOWN|DEADLINE_EXCEEDED|UNIMPLEMENTED|INTERNAL|UNAVAILABLE|DATA_LOSS"}[5m])
            ) >= 5
          )
          / sum by (backend, service, method) (
            (tidegate_gateway_deliveries_total unless tidegate_gateway_deliveries_total offset 5m)
            or increase(tidegate_gateway_deliveries_total[5m])
          ) > 0.05
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the deliveries of {{ $labels.service }}/{{ $labels.method }} to {{ $labels.backend }} fail."

      # This rule and the next two drop `instance`, so that another manager's takeover is not a new alert.
      - alert: TidegateDeliveriesLate
        expr: max by (backend) (tidegate_manager_oldest_due_call_seconds) > 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A call to {{ $labels.backend }} has been due for {{ $value | humanizeDuration }}. `tidegate call groups --oldest` says why it waits."

      # Refused calls are failed calls too, and are kept for days. So the rule looks at an hour's growth, not the count.
      - alert: TidegateFailedCallsPileUp
        expr: |
          max by (backend) (tidegate_manager_failed_calls) > 100 + 1.1 * (
            max by (backend) (tidegate_manager_failed_calls offset 1h)
            or 0 * max by (backend) (tidegate_manager_failed_calls)
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Failed calls to {{ $labels.backend }} have grown to {{ $value }}. `tidegate call list --state failed` shows them."

      # No manager reports the pause during a takeover. The range bridges that gap, which would start the hour again.
      - alert: TidegatePauseLeftOn
        expr: max by (backend, method) (max_over_time(tidegate_manager_paused[2m])) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Deliveries have been paused for over an hour. `tidegate call resume{{ with $labels.backend }} --backend {{ . }}{{ end }}{{ with $labels.method }} --method '{{ . }}'{{ end }}` ends that."

      - alert: TidegateJobsNeedAttention
        expr: max(tidegate_manager_jobs_needing_attention) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} jobs are neither done nor undone. `tidegate job list --attention` shows them."

      - alert: TidegateScheduleFailing
        expr: max by (schedule) (tidegate_manager_schedule_failing) == 1
        labels: {severity: warning}
        annotations:
          summary: "A schedule is blocked, or its last run has failed. `tidegate schedule show {{ $labels.schedule }}` says why."

      - alert: TidegateTicksLate
        expr: max(tidegate_manager_oldest_due_tick_seconds) > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A schedule's tick has been due for {{ $value | humanizeDuration }}. Check the gateways, and `tidegate schedule list`."
