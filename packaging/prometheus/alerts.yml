# These example alerts assume a job named spillway, and a client named zeek.
groups:
  - name: spillway
    rules:
      - alert: SpillwayDown
        expr: up{job="spillway"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The controller does not answer. The switch still forwards, but nothing new is bypassed or blocked.

      - alert: SpillwayNoLeader
        expr: max by (job) (spillway_leading) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No controller leads. The switch still forwards, but nothing new is bypassed or blocked.

      - alert: SpillwayNoStandby
        expr: spillway_standbys_ready == 0 or spillway_etcd_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No standby could take over, and spillway status says why.

      - alert: SpillwaySwitchNotReady
        expr: spillway_switch_state{state="ready"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Switch {{ $labels.switch }} is away or degraded, and spillway status says why.

      - alert: SpillwayRivalEntries
        expr: spillway_table_rival_entries > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Foreign entries on {{ $labels.switch }} can take packets past blocks and the firewall.

      - alert: SpillwayTableNearlyFull
        expr: (spillway_table_entries + spillway_table_foreign_entries) / spillway_table_max_entries > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The table of {{ $labels.switch }} is over 80% full.

      - alert: SpillwayRequestsRefused
        expr: sum by (instance, client, outcome) (rate(spillway_requests_total{outcome!~"installed|held|observed"}[10m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests of {{ $labels.client }} are refused as {{ $labels.outcome }}.

      - alert: SpillwayInstallsSlow
        expr: histogram_quantile(0.99, rate(spillway_install_seconds_bucket[10m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One install in a hundred takes over 250 ms.

      - alert: SpillwayStoreFailing
        expr: spillway_store_failing == 1 or increase(spillway_store_errors_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: The store fails, so new shunts are refused. Is the disk full?

      - alert: SpillwayTaskFailed
        expr: spillway_failed_tasks > 0 or increase(spillway_task_failures_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: A background task of the controller has failed, which spillway status or the log names.

      - alert: SpillwayReloadFailed
        expr: spillway_last_reload_failed == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The config on disk is not the one in force, and a restart may fail on it.

      - alert: SpillwayClientAway
        expr: spillway_client_streams{client="zeek"} == 0 or spillway_client_streams{role="reporter"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Client {{ $labels.client }} is not connected.

      - alert: SpillwayAgentAway
        expr: spillway_agent_connected == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Without agent {{ $labels.agent }}, connections that return from a bypass may stall.

      - alert: SpillwaySensorGroupOut
        expr: spillway_sensor_group_state{state=~"down|silent"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Sensor group {{ $labels.group }} is {{ $labels.state }}.

      - alert: SpillwaySensorDropping
        expr: spillway_sensor_dropped_ratio > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Sensor {{ $labels.sensor }} drops over 1% of its packets.

      - alert: SpillwayNoFirewall
        expr: spillway_cluster_members{state="active"} == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: No firewall of {{ $labels.domain }} is known to be active.

      - alert: SpillwayClusterTooSmall
        expr: spillway_cluster_members_needed > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The load on {{ $labels.domain }} needs more active firewalls.

      - alert: SpillwayDomainProblem
        expr: spillway_domain_problem == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Domain {{ $labels.domain }} has a problem, which spillway status names.

      - alert: SpillwayLongHold
        expr: spillway_holds > 0
        for: 1d
        labels: { severity: info }
        annotations:
          summary: Holds have been in force for a day.
