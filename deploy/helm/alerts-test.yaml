# For `promtool test rules`.
rule_files: [ax/alerts.yaml]
tests:
  - name: a wait that lasts is reported once, however many servers see it
    interval: 1m
    input_series:
      - {series: 'ax_runs{instance="a", kind="task", phase="Suspended", reason="BudgetExceeded"}', values: 2x20}
      - {series: 'ax_runs{instance="b", kind="task", phase="Suspended", reason="BudgetExceeded"}', values: 2x20}
      - {series: 'ax_runs{instance="a", kind="task", phase="Running", reason="AwaitingApproval"}', values: 1x5 0x15}
      - {series: 'ax_runs{instance="a", kind="task", phase="Suspended", reason="Scheduled"}', values: 9x20}
      - {series: 'ax_runs{instance="a", kind="sandbox", phase="Suspended", reason="Interrupted"}', values: 9x20}
      - {series: 'ax_runs{instance="a", kind="sandbox", phase="Running", reason="DiskFull"}', values: 1x20}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing", alertname=~"AxRuns.*"}
        eval_time: 20m
        exp_samples:
          - labels: ALERTS{alertstate="firing", alertname="AxRunsWaitForPerson", severity="warning", kind="task", reason="BudgetExceeded"}
            value: 1
          - labels: ALERTS{alertstate="firing", alertname="AxRunsWaitForDisk", severity="critical", kind="sandbox"}
            value: 1
  - name: a busy server raises nothing, and one in trouble raises each of the other alerts
    interval: 1m
    input_series:
      - {series: 'ax_build_info{instance="a"}', values: 1x120 stale}
      - {series: 'ax_runs{instance="a", kind="task", phase="Pending", reason="Queued"}', values: 50x260}
      - {series: 'ax_log_events_total{instance="a", type="started"}', values: 0+1x120 120x140}
      - {series: 'ax_disk_free_bytes{instance="a"}', values: 9e9x120 1e6x140}
      - {series: 'ax_occurrences_ended_total{instance="a", outcome="failed"}', values: 0x240 1x20}
      - {series: 'ax_notification_failures_total{instance="a"}', values: 0x120 0+1x140}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 2h, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 250m, exp_samples: [{value: 5}]}
