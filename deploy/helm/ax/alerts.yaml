# Prometheus's alerting rules for ax. The chart installs them for its own namespace. Without Kubernetes, name this file in
# rule_files. Every server reports the same ax_runs, so the rules take the maximum and not the sum.
groups:
  - name: ax
    rules:
      - alert: AxRunsWaitForPerson
        expr: >-
          max by (namespace, kind, reason) (ax_runs{namespace=~".*", phase!="Failed",
          reason=~"AwaitingApproval|BudgetExceeded|CredentialMissing|WorkspaceMissing|GatewayMissing|ModelMissing"}
          or ax_runs{namespace=~".*", kind="task", reason="Interrupted"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} runs of the kind {{ $labels.kind }} wait for a person, as {{ $labels.reason }}."
          description: "`ax get {{ $labels.kind }} -A` lists them, and `ax describe` says what each needs."
      - alert: AxRunsWaitForDisk
        expr: max by (namespace, kind) (ax_runs{namespace=~".*", reason="DiskFull"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} runs of the kind {{ $labels.kind }} wait for room on a server's disk."
          description: "`ax df` shows what would free some. Their latest files are lost if that server stops first."
      - alert: AxDiskAlmostFull
        expr: ax_disk_free_bytes{namespace=~".*"} < 2 ^ 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} has less than 1 GiB left."
      - alert: AxQueueStalled
        expr: >-
          max by (namespace) (ax_runs{namespace=~".*", kind="task", reason="Queued"}) > 0
          unless sum by (namespace) (increase(ax_log_events_total{namespace=~".*", type="started"}[1h])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} Tasks wait in the queue, and none has started for an hour."
      - alert: AxOccurrenceFailed
        expr: sum by (namespace) (increase(ax_occurrences_ended_total{namespace=~".*", outcome="failed"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "An occurrence of a scheduled Task has failed in the last hour. The server's log names the Task."
      - alert: AxNotificationsFail
        expr: sum by (namespace) (increase(ax_notification_failures_total{namespace=~".*"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A webhook does not take ax's notifications. The server's log says why."
      - alert: AxMetricsMissing
        expr: absent(ax_build_info{namespace=~".*"})
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus gets no metrics from ax, so no other alert about it can fire."
