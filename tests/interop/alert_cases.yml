# Cases for `promtool test rules`. Samples are a minute apart, and `AxN` is N + 1 samples of A.
# A check with no `exp_alerts` expects silence. test_prometheus.py wants both kinds of check for every rule.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 30s

tests:
  - name: a role is down, but not for one scrape, and other jobs are not ours
    interval: 1m
    input_series:
      - {series: 'up{job="journal",instance="j1"}', values: 1 1 0x5}
      - {series: 'up{job="gateway",instance="g1"}', values: 1 1 0 1x4}
      - {series: 'up{job="node",instance="n1"}', values: 0x7}
    alert_rule_test:
      - {alertname: TidegateRoleDown, eval_time: 2m}
      - alertname: TidegateRoleDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: journal, instance: j1}
            exp_annotations: {summary: The journal at j1 does not answer.}

  - name: the journal's leader changes, and then there is none
    interval: 1m
    input_series:
      - {series: 'tidegate_journal_is_leader{instance="j1"}', values: 1 1 0x5}
      - {series: 'tidegate_journal_is_leader{instance="j2"}', values: 0 0 1 1 0x3}
    alert_rule_test:
      - {alertname: TidegateJournalHasNoLeader, eval_time: 3m}
      - alertname: TidegateJournalHasNoLeader
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No record, job or durable call is accepted. Bring back a majority of the journal's nodes.

  - name: elections count once, however many nodes see them
    interval: 1m
    input_series:
      - {series: 'tidegate_journal_term{instance="j1"}', values: 1+1x7 8x15}
      - {series: 'tidegate_journal_term{instance="j2"}', values: 1+1x7 8x15}
    alert_rule_test:
      - {alertname: TidegateJournalElectsOften, eval_time: 5m}
      - alertname: TidegateJournalElectsOften
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The journal keeps changing its leader. Check the network and the disks of its nodes.
      - {alertname: TidegateJournalElectsOften, eval_time: 20m}

  - name: one disk is slow, one is fast and one is idle
    interval: 1m
    input_series:
      - {series: 'tidegate_journal_sync_duration_seconds_bucket{instance="j1",le="0.5"}', values: 0x10}
      - {series: 'tidegate_journal_sync_duration_seconds_bucket{instance="j1",le="1"}', values: 0+60x10}
      - {series: 'tidegate_journal_sync_duration_seconds_bucket{instance="j1",le="+Inf"}', values: 0+60x10}
      - {series: 'tidegate_journal_sync_duration_seconds_bucket{instance="j2",le="0.5"}', values: 0+60x10}
      - {series: 'tidegate_journal_sync_duration_seconds_bucket{instance="j2",le="+Inf"}', values: 0+60x10}
      - {series: 'tidegate_journal_sync_duration_seconds_bucket{instance="j3",le="0.5"}', values: 0x10}
      - {series: 'tidegate_journal_sync_duration_seconds_bucket{instance="j3",le="+Inf"}', values: 9x10}
    alert_rule_test:
      - {alertname: TidegateJournalSyncsSlowly, eval_time: 5m}
      - alertname: TidegateJournalSyncsSlowly
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: j1}
            exp_annotations: {summary: The disk of j1 takes 995ms to sync.}

  - name: one disk has less than 1 GiB free
    interval: 1m
    input_series:
      - {series: 'tidegate_journal_disk_free_bytes{instance="j1"}', values: 536870912x5}
      - {series: 'tidegate_journal_disk_free_bytes{instance="j2"}', values: 1073741824x5}
    alert_rule_test:
      - {alertname: TidegateJournalDiskFills, eval_time: 4m}
      - alertname: TidegateJournalDiskFills
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: j1}
            exp_annotations: {summary: "j1 has 512MiB free, and appends stop at its reserve."}

  - name: a standby takes over, and then it is gone too
    interval: 1m
    input_series:
      - {series: 'tidegate_manager_active{instance="m1"}', values: 1 1 0x5}
      - {series: 'tidegate_manager_active{instance="m2"}', values: 0 0 1 1 stale}
    alert_rule_test:
      - {alertname: TidegateNoActiveManager, eval_time: 3m}
      - alertname: TidegateNoActiveManager
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No job or durable call is accepted or started. Check the resource managers and the journal.

  - name: each quota is held against its own limit, and the disk's has no back end
    interval: 1m
    input_series:
      - {series: 'tidegate_manager_quota_used{quota="pending",backend="payments"}', values: 81x5}
      - {series: 'tidegate_manager_quota_limit{quota="pending",backend="payments"}', values: 100x5}
      - {series: 'tidegate_manager_quota_used{quota="pending",backend="orders"}', values: 800x5}
      - {series: 'tidegate_manager_quota_limit{quota="pending",backend="orders"}', values: 1000x5}
      - {series: 'tidegate_manager_quota_used{quota="disk"}', values: 9x5}
      - {series: 'tidegate_manager_quota_limit{quota="disk"}', values: 10x5}
    alert_rule_test:
      - {alertname: TidegateQuotaNearlyFull, eval_time: 4m}
      - alertname: TidegateQuotaNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, quota: pending, backend: payments}
            exp_annotations:
              summary: The quota pending of payments is over 80% full. `tidegate status` says what to do.
          - exp_labels: {severity: warning, quota: disk}
            exp_annotations:
              summary: The quota disk is over 80% full. `tidegate status` says what to do.

  - name: refused and lost work are reported at once
    interval: 1m
    input_series:
      - {series: tidegate_manager_refusing, values: 0 1}
      - {series: tidegate_manager_lost_records, values: 0 3}
    alert_rule_test:
      - {alertname: TidegateWorkIsRefused, eval_time: 0m}
      - {alertname: TidegateStoredWorkLost, eval_time: 0m}
      - alertname: TidegateWorkIsRefused
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Jobs or durable calls are refused or held at a limit. `tidegate status` names it, and says what to do.
      - alertname: TidegateStoredWorkLost
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 3 stored jobs or calls were lost to damage. Check the journal's disk.}

  - name: the memory of jobs passes 80%
    interval: 1m
    input_series:
      - {series: tidegate_manager_job_memory_bytes, values: 80x5 81x5}
      - {series: tidegate_manager_job_memory_limit_bytes, values: 100x11}
    alert_rule_test:
      - {alertname: TidegateJobMemoryNearlyFull, eval_time: 10m}
      - alertname: TidegateJobMemoryNearlyFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Unfinished jobs take over 80% of the resource manager's --job-memory.}

  - name: one executor is enough
    interval: 1m
    input_series:
      - {series: 'tidegate_executor_registered{instance="e1"}', values: 0x6}
      - {series: 'tidegate_executor_registered{instance="e2"}', values: 1x3 stale}
    alert_rule_test:
      - {alertname: TidegateNoExecutor, eval_time: 4m}
      - alertname: TidegateNoExecutor
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Jobs and durable calls wait, because no executor is registered."}

  - name: a back end loses its replicas one by one
    interval: 1m
    input_series:
      - {series: 'tidegate_gateway_healthy_replicas{backend="payments"}', values: 2 1 1 0 0}
    alert_rule_test:
      - {alertname: TidegateBackendDown, eval_time: 3m}
      - alertname: TidegateBackendDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, backend: payments}
            exp_annotations: {summary: The back end payments has no healthy replica.}

  - name: one gateway's configuration is put right, and another's is not
    interval: 1m
    input_series:
      - {series: 'tidegate_gateway_config_refused{instance="g1"}', values: 1x6}
      - {series: 'tidegate_gateway_config_refused{instance="g2"}', values: 1 1 0x4}
    alert_rule_test:
      - {alertname: TidegateConfigurationRefused, eval_time: 4m}
      - alertname: TidegateConfigurationRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g1}
            exp_annotations:
              summary: g1 refuses its configuration file, and would not start with it. `tidegate status` says why.

  - name: a file of keys goes bad
    interval: 1m
    input_series:
      - {series: 'tidegate_unusable_files{instance="g1",state="stale"}', values: 0 0 1x4 0x3}
      - {series: 'tidegate_unusable_files{instance="g1",state="expired"}', values: 0x6 1x3}
    alert_rule_test:
      - {alertname: TidegateKeyFileUnusable, eval_time: 2m}
      - alertname: TidegateKeyFileUnusable
        eval_time: 3m
        exp_alerts: &unusable
          - exp_labels: {severity: critical, instance: g1}
            exp_annotations: {summary: "g1 cannot use a file of tokens, keys or certificates. Its log names the file."}
      # The alert holds at the moment when the file's keys expire.
      - {alertname: TidegateKeyFileUnusable, eval_time: 7m, exp_alerts: *unusable}

  - name: an issuer's keys go stale, and then expire
    interval: 1m
    input_series:
      - {series: 'tidegate_gateway_failing_jwks_urls{instance="g1",state="stale"}', values: 1x19 0x5}
      - {series: 'tidegate_gateway_failing_jwks_urls{instance="g1",state="expired"}', values: 0x19 1x5}
    alert_rule_test:
      - {alertname: TidegateIssuerKeysStale, eval_time: 14m}
      - {alertname: TidegateIssuerKeysExpired, eval_time: 15m}
      - alertname: TidegateIssuerKeysStale
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: g1, state: stale}
            exp_annotations: {summary: "g1 cannot fetch an issuer's keys, and its last ones will expire."}
      - {alertname: TidegateIssuerKeysStale, eval_time: 21m}
      - alertname: TidegateIssuerKeysExpired
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: critical, instance: g1, state: expired}
            exp_annotations: {summary: "g1 has no keys of an issuer, and refuses its tokens."}

  - name: calls fail by a server's faults, and not by refusals or by a few faults
    interval: 1m
    input_series:
      - {series: 'tidegate_gateway_calls_total{service="Broken",code="OK"}', values: 0+90x12}
      - {series: 'tidegate_gateway_calls_total{service="Broken",code="INTERNAL"}', values: 0+10x12}
      - {series: 'tidegate_gateway_calls_total{service="Strict",code="NOT_FOUND"}', values: 0+100x12}
      - {series: 'tidegate_gateway_calls_total{service="Good",code="OK"}', values: 0+99x12}
      - {series: 'tidegate_gateway_calls_total{service="Good",code="INTERNAL"}', values: 0+1x12}
    alert_rule_test:
      - {alertname: TidegateCallsFail, eval_time: 5m}
      - alertname: TidegateCallsFail
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, service: Broken}
            exp_annotations: {summary: 10% of the calls to Broken fail.}

  - name: deliveries fail for ten minutes, on series that exist already
    interval: 1m
    input_series:
      - series: tidegate_gateway_deliveries_total{backend="payments",service="Payments",method="Charge",code="OK"}
        values: 9000+90x30
      - series: tidegate_gateway_deliveries_total{backend="payments",service="Payments",method="Charge",code="INTERNAL"}
        values: 50x9 50+10x10 150x10
    alert_rule_test:
      # Prometheus has just started, and must not take the old faults for a burst.
      - {alertname: TidegateDeliveriesFailing, eval_time: 1m}
      - {alertname: TidegateDeliveriesFailing, eval_time: 10m}
      - alertname: TidegateDeliveriesFailing
        eval_time: 18m
        exp_alerts: &a_tenth_fail
          - exp_labels: {severity: critical, backend: payments, service: Payments, method: Charge}
            exp_annotations: {summary: 10% of the deliveries of Payments/Charge to payments fail.}
      - {alertname: TidegateDeliveriesFailing, eval_time: 26m}

  - name: a burst of faults is over before its series is first scraped
    interval: 1m
    input_series:
      - series: tidegate_gateway_deliveries_total{backend="payments",service="Payments",method="Charge",code="OK"}
        values: _x10 4500x10
      - series: tidegate_gateway_deliveries_total{backend="payments",service="Payments",method="Charge",code="INTERNAL"}
        values: _x10 500x10
    alert_rule_test:
      - {alertname: TidegateDeliveriesFailing, eval_time: 9m}
      - {alertname: TidegateDeliveriesFailing, eval_time: 10m, exp_alerts: *a_tenth_fail}
      - {alertname: TidegateDeliveriesFailing, eval_time: 14m, exp_alerts: *a_tenth_fail}
      - {alertname: TidegateDeliveriesFailing, eval_time: 16m}

  - name: a burst of faults is not hidden by a long past of successes
    interval: 1m
    input_series:
      - series: tidegate_gateway_deliveries_total{backend="payments",service="Payments",method="Charge",code="OK"}
        values: 1000000+900x12
      - series: tidegate_gateway_deliveries_total{backend="payments",service="Payments",method="Charge",code="INTERNAL"}
        values: _x10 500x2
    alert_rule_test:
      - {alertname: TidegateDeliveriesFailing, eval_time: 10m, exp_alerts: *a_tenth_fail}

  - name: declined cards, a busy back end and a few faults are no incident
    interval: 1m
    input_series:
      - series: tidegate_gateway_deliveries_total{method="Charge",code="FAILED_PRECONDITION"}
        values: 500+100x10
      - {series: 'tidegate_gateway_deliveries_total{method="Busy",code="RESOURCE_EXHAUSTED"}', values: 0+100x10}
      - {series: 'tidegate_gateway_deliveries_total{method="Rare",code="INTERNAL"}', values: 4x10}
    alert_rule_test:
      - {alertname: TidegateDeliveriesFailing, eval_time: 0m}
      - {alertname: TidegateDeliveriesFailing, eval_time: 10m}

  - name: one back end's oldest call grows old, and another's backlog moves
    interval: 1m
    input_series:
      - {series: 'tidegate_manager_oldest_due_call_seconds{instance="m1",backend="payments"}', values: 0+60x12 0}
      - {series: 'tidegate_manager_oldest_due_call_seconds{instance="m1",backend="orders"}', values: 300x13}
    alert_rule_test:
      - {alertname: TidegateDeliveriesLate, eval_time: 11m}
      - alertname: TidegateDeliveriesLate
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, backend: payments}
            exp_annotations:
              summary: A call to payments has been due for 12m 0s. `tidegate call groups --oldest` says why it waits.
      - {alertname: TidegateDeliveriesLate, eval_time: 13m}

  - name: failed calls jump, from none and from many, while everyday refusals grow slowly through a takeover
    interval: 1m
    input_series:
      - {series: 'tidegate_manager_failed_calls{instance="m2",backend="payments"}', values: _x70 500x70}
      - {series: 'tidegate_manager_failed_calls{instance="m1",backend="orders"}', values: 1000x64 stale}
      - {series: 'tidegate_manager_failed_calls{instance="m2",backend="orders"}', values: _x65 1000x4 1500x70}
      - {series: 'tidegate_manager_failed_calls{instance="m1",backend="cards"}', values: 50000+5x64 stale}
      - {series: 'tidegate_manager_failed_calls{instance="m2",backend="cards"}', values: _x66 50330+5x74}
    alert_rule_test:
      - {alertname: TidegateFailedCallsPileUp, eval_time: 74m}
      - alertname: TidegateFailedCallsPileUp
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, backend: payments}
            exp_annotations:
              summary: Failed calls to payments have grown to 500. `tidegate call list --state failed` shows them.
          - exp_labels: {severity: warning, backend: orders}
            exp_annotations:
              summary: Failed calls to orders have grown to 1500. `tidegate call list --state failed` shows them.
      - {alertname: TidegateFailedCallsPileUp, eval_time: 131m}

  - name: two pauses are left on, one of them through a takeover, and a third is ended in time
    interval: 1m
    input_series:
      - {series: 'tidegate_manager_paused{instance="m1",backend="payments"}', values: 1x29 stale}
      - {series: 'tidegate_manager_paused{instance="m2",backend="payments"}', values: _x31 1x30 stale}
      - {series: 'tidegate_manager_paused{instance="m1",method="Refund*"}', values: 1x61 stale}
      - {series: 'tidegate_manager_paused{instance="m1",backend="orders"}', values: 1x50 stale}
    alert_rule_test:
      - {alertname: TidegatePauseLeftOn, eval_time: 59m}
      - alertname: TidegatePauseLeftOn
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, backend: payments}
            exp_annotations:
              summary: Deliveries have been paused for over an hour. `tidegate call resume --backend payments` ends that.
          - exp_labels: {severity: warning, method: Refund*}
            exp_annotations:
              summary: Deliveries have been paused for over an hour. `tidegate call resume --method 'Refund*'` ends that.
      - {alertname: TidegatePauseLeftOn, eval_time: 64m}

  - name: two jobs need attention and are mended, a schedule fails once, and no gateway takes ticks for a while
    interval: 1m
    input_series:
      - {series: 'tidegate_manager_jobs_needing_attention{instance="m1"}', values: 0x4 2x9 0x10}
      - {series: 'tidegate_manager_schedule_failing{instance="m1",schedule="nightly"}', values: _x5 1x9 stale}
      - {series: 'tidegate_manager_oldest_due_tick_seconds{instance="m1"}', values: 0x4 30+60x9 0x10}
    alert_rule_test:
      - {alertname: TidegateJobsNeedAttention, eval_time: 4m}
      - alertname: TidegateJobsNeedAttention
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 2 jobs are neither done nor undone. `tidegate job list --attention` shows them.
      - alertname: TidegateScheduleFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, schedule: nightly}
            exp_annotations:
              summary: A schedule is blocked, or its last run has failed. `tidegate schedule show nightly` says why.
      - {alertname: TidegateScheduleFailing, eval_time: 16m}
      - {alertname: TidegateTicksLate, eval_time: 5m}
      - alertname: TidegateTicksLate
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A schedule's tick has been due for 3m 30s. Check the gateways, and `tidegate schedule list`.
