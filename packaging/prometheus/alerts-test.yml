# Run these tests with `promtool test rules alerts-test.yml`.
rule_files: [alerts.yml]
tests:
  # Every metric is healthy for 30 minutes, and then every one is faulty.
  - interval: 1m
    input_series:
      - { series: 'up{job="spillway"}', values: 1x30 0x30 }
      - { series: 'spillway_switch_state{switch="s",state="ready"}', values: 1x30 0x30 }
      - { series: 'spillway_table_rival_entries{switch="s"}', values: 0x30 1x30 }
      - { series: 'spillway_table_entries{switch="s"}', values: 700x61 }
      - { series: 'spillway_table_foreign_entries{switch="s"}', values: 0x30 200x30 }
      - { series: 'spillway_table_max_entries{switch="s"}', values: 1000x61 }
      - { series: 'spillway_requests_total{client="zeek",outcome="held"}', values: 0+60x61 }
      - { series: 'spillway_requests_total{client="zeek",outcome="table_full"}', values: 0x30 0+60x30 }
      - { series: 'spillway_install_seconds_bucket{le="0.25"}', values: 0+10x30 300x30 }
      - { series: 'spillway_install_seconds_bucket{le="1.0"}', values: 0+10x61 }
      - { series: 'spillway_install_seconds_bucket{le="+Inf"}', values: 0+10x61 }
      - { series: spillway_store_errors_total, values: 3x30 3+1x30 }
      - { series: spillway_store_failing, values: 0x30 1x30 }
      - { series: spillway_failed_tasks, values: 0x30 1x30 }
      - { series: spillway_task_failures_total, values: 2x61 }
      - { series: spillway_last_reload_failed, values: 0x30 1x30 }
      - { series: 'spillway_client_streams{client="zeek",role="client"}', values: 1x30 0x30 }
      - { series: 'spillway_client_streams{client="script",role="client"}', values: 0x61 }
      - { series: 'spillway_agent_connected{agent="a"}', values: 1x30 0x30 }
      - { series: 'spillway_sensor_group_state{group="a",state="silent"}', values: 0x30 1x30 }
      - { series: 'spillway_sensor_group_state{group="b",state="drained"}', values: 1x61 }
      - { series: 'spillway_sensor_dropped_ratio{sensor="z"}', values: 0.001x30 0.05x30 }
      - { series: 'spillway_cluster_members{domain="d",state="active"}', values: 2x30 0x30 }
      - { series: 'spillway_cluster_members_needed{domain="d"}', values: -1x30 1x30 }
      - { series: 'spillway_domain_problem{domain="d"}', values: 0x30 1x30 }
      - { series: spillway_leading, values: 1x30 0x30 }
      - { series: spillway_standbys_ready, values: 1x30 0x30 }
      - { series: spillway_holds, values: 0x30 1x1500 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 30m, exp_samples: [] }
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 60m
        exp_samples: [{ labels: "{}", value: 18 }]
      - expr: count(ALERTS{alertname="SpillwayLongHold",alertstate="firing"})
        eval_time: 25h
        exp_samples: [{ labels: "{}", value: 1 }]
