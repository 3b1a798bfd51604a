# For "promtool test rules". The host "bad" has every fault, and "good" has none.
rule_files: [../../../docs/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'raft_host_replicas{instance="good",state="all"}', values: 10+0x70}
      - {series: 'raft_host_replicas{instance="bad",state="all"}', values: 10+0x70}
      - {series: 'raft_host_replicas{instance="good",state="leaderless"}', values: 0+0x70}
      - {series: 'raft_host_replicas{instance="bad",state="leaderless"}', values: 3+0x70}
      - {series: 'raft_host_replicas{instance="good",state="failed"}', values: 0+0x70}
      - {series: 'raft_host_replicas{instance="bad",state="failed"}', values: 1+0x70}
      - {series: 'raft_host_replicas{instance="good",state="joint"}', values: 0+0x30 1+0x40}
      - {series: 'raft_host_replicas{instance="bad",state="joint"}', values: 1+0x70}
      - {series: 'raft_host_peer_live{instance="good",peer="c"}', values: 1+0x70}
      - {series: 'raft_host_peer_live{instance="bad",peer="c"}', values: 0+0x70}
      - {series: 'raft_host_request_duration_seconds_count{instance="good",op="write"}', values: 0+100x70}
      - {series: 'raft_host_request_duration_seconds_count{instance="bad",op="write"}', values: 0+100x70}
      - {series: 'raft_host_request_duration_seconds_count{instance="good",op="write",error_type="canceled"}', values: 0+50x70}
      - {series: 'raft_host_request_duration_seconds_count{instance="bad",op="write",error_type="canceled"}', values: 0+0x70}
      - {series: 'raft_host_request_duration_seconds_count{instance="good",op="write",error_type="no_leader"}', values: 0+1x70}
      - {series: 'raft_host_request_duration_seconds_count{instance="bad",op="write",error_type="no_leader"}', values: 0+50x70}
      - {series: 'raft_host_request_duration_seconds_bucket{instance="good",op="write",le="0.5"}', values: 0+100x70}
      - {series: 'raft_host_request_duration_seconds_bucket{instance="bad",op="write",le="0.5"}', values: 0+50x70}
      - {series: 'raft_host_request_duration_seconds_bucket{instance="good",op="write",le="1"}', values: 0+100x70}
      - {series: 'raft_host_request_duration_seconds_bucket{instance="bad",op="write",le="1"}', values: 0+100x70}
      - {series: 'raft_host_request_duration_seconds_bucket{instance="good",op="write",le="+Inf"}', values: 0+100x70}
      - {series: 'raft_host_request_duration_seconds_bucket{instance="bad",op="write",le="+Inf"}', values: 0+100x70}
      - {series: 'raft_host_log_sync_duration_seconds_bucket{instance="good",le="0.1"}', values: 0+100x70}
      - {series: 'raft_host_log_sync_duration_seconds_bucket{instance="bad",le="0.1"}', values: 0+50x70}
      - {series: 'raft_host_log_sync_duration_seconds_bucket{instance="good",le="0.25"}', values: 0+100x70}
      - {series: 'raft_host_log_sync_duration_seconds_bucket{instance="bad",le="0.25"}', values: 0+100x70}
      - {series: 'raft_host_log_sync_duration_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x70}
      - {series: 'raft_host_log_sync_duration_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x70}
      - {series: 'raft_host_leader_changes_total{instance="good"}', values: 0+1x70}
      - {series: 'raft_host_leader_changes_total{instance="bad"}', values: 0+10x70}
      - {series: 'raft_host_queue_size_bytes{instance="good",queue="retained"}', values: 200000000+0x70}
      - {series: 'raft_host_queue_size_bytes{instance="bad",queue="retained"}', values: 0+0x70}
      - {series: 'raft_host_queue_size_bytes{instance="good",queue="unsynced"}', values: 1000+0x70}
      - {series: 'raft_host_queue_size_bytes{instance="bad",queue="unsynced"}', values: 60000000+0x70}
      - {series: 'raft_host_quic_packets_sent_total{instance="good"}', values: 0+1000x70}
      - {series: 'raft_host_quic_packets_sent_total{instance="bad"}', values: 0+1000x70}
      - {series: 'raft_host_quic_packets_lost_total{instance="good"}', values: 0+1x70}
      - {series: 'raft_host_quic_packets_lost_total{instance="bad"}', values: 0+50x70}
      - {series: 'raft_host_replicas{instance="good",state="stuck"}', values: 0+0x63 1 0+0x6}
      - {series: 'raft_host_replicas{instance="bad",state="stuck"}', values: 1+0x70}
      - {series: 'raft_host_disk_size_bytes{instance="good"}', values: 1000000+0x70}
      - {series: 'raft_host_disk_size_bytes{instance="bad"}', values: 1000000+0x70}
      - {series: 'raft_host_disk_free_bytes{instance="good"}', values: 400000-10x70}
      - {series: 'raft_host_disk_free_bytes{instance="bad"}', values: 120000-1000x70}
      - {series: 'raft_host_store_stalled_seconds_total{instance="good"}', values: 0+1x70}
      - {series: 'raft_host_store_stalled_seconds_total{instance="bad"}', values: 0+20x70}
      - {series: 'raft_host_store_sublevels{instance="good"}', values: 8+0x70}
      - {series: 'raft_host_store_sublevels{instance="bad"}', values: 50+0x70}
      - {series: 'raft_host_paused_seconds_total{instance="good"}', values: 0+1x70}
      - {series: 'raft_host_paused_seconds_total{instance="bad"}', values: 0+20x70}
      - {series: 'raft_host_certificate_expiry_timestamp_seconds{instance="good",use="api"}', values: 1400000+0x70}
      - {series: 'raft_host_certificate_expiry_timestamp_seconds{instance="bad",use="api"}', values: 1000000+0x70}
    promql_expr_test:
      - expr: count by (instance, alertname) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{instance="bad",alertname="RaftHostShardsWithoutLeader"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostReplicasFailed"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostRequestsFailing"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostPeerSilent"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostWritesSlow"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostDiskSlow"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostLeadersUnstable"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostReconfigurationStuck"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostBacklog"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostCertificateExpiring"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostPacketLoss"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostStateMachinesStuck"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostDiskLow"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostDiskFilling"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostStoreStalling"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostStoreBehind"}', value: 1}
          - {labels: '{instance="bad",alertname="RaftHostProcessStarved"}', value: 1}
