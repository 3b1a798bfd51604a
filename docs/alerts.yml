# Prometheus alert rules for raft-host. The thresholds suit the default settings
# on solid-state disks. telemetry.md describes the metrics.
groups:
  - name: raft-host
    rules:
      - alert: RaftHostShardsWithoutLeader
        expr: raft_host_replicas{state="leaderless"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} replicas on {{ $labels.instance }} have no leader"
          description: "`raft-host status` names the shards without a quorum, and the hosts that they lack."

      - alert: RaftHostReplicasFailed
        expr: raft_host_replicas{state="failed"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} replicas on {{ $labels.instance }} have stopped"
          description: "The host's log gives the cause for each."

      - alert: RaftHostStateMachinesStuck
        expr: raft_host_replicas{state="stuck"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} state machines on {{ $labels.instance }} are stuck"
          description: "The host's log names the shard and the method for each."

      - alert: RaftHostRequestsFailing
        expr: |
          sum without (op, error_type) (rate(raft_host_request_duration_seconds_count{error_type!~"|canceled|query"}[5m]))
            / sum without (op, error_type) (rate(raft_host_request_duration_seconds_count[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the timed requests on {{ $labels.instance }} fail"
          description: "The label error_type of raft_host_request_duration_seconds says how."

      - alert: RaftHostPeerSilent
        expr: raft_host_peer_live == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not hear from {{ $labels.peer }}"
          description: "The peer is down or cut off, or its disk has stalled."

      - alert: RaftHostWritesSlow
        expr: histogram_quantile(0.99, rate(raft_host_request_duration_seconds_bucket{op="write", error_type=""}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Writes on {{ $labels.instance }} take {{ $value | humanizeDuration }} at p99"
          description: "`raft-host why` gives the cause."

      - alert: RaftHostDiskSlow
        expr: histogram_quantile(0.99, rate(raft_host_log_sync_duration_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Syncs on {{ $labels.instance }} take {{ $value | humanizeDuration }} at p99"
          description: "If raft_host_log_batch_size_bytes has not risen too, suspect the disk and not the load."

      - alert: RaftHostDiskLow
        expr: raft_host_disk_free_bytes / raft_host_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the disk of {{ $labels.instance }} is free"
          description: "Below its reserve, a host hands its leaders over and takes no replicas. Add space or hosts."

      - alert: RaftHostDiskFilling
        expr: |
          predict_linear(raft_host_disk_free_bytes[30m], 4 * 3600) < 0
            and raft_host_disk_free_bytes / raft_host_disk_size_bytes < 0.5
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within four hours"
          description: "raft_host_store_size_bytes and raft_host_log_size_bytes show which part grows."

      - alert: RaftHostStoreStalling
        expr: rate(raft_host_store_stalled_seconds_total[5m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The store on {{ $labels.instance }} stops writes {{ $value | humanizePercentage }} of the time"
          description: "Its flushes or compactions cannot keep up. Write less, or give it a faster disk."

      - alert: RaftHostStoreBehind
        expr: raft_host_store_sublevels > 32
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The store on {{ $labels.instance }} has {{ $value }} sublevels to compact"
          description: "Reads slow down with each, and at 64 writes stall."

      - alert: RaftHostProcessStarved
        expr: rate(raft_host_paused_seconds_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is paused or short of processors {{ $value | humanizePercentage }} of the time"
          description: "Look for a processor limit, swapping or another busy program. `raft-host why` says what it delays."

      - alert: RaftHostLeadersUnstable
        expr: increase(raft_host_leader_changes_total[15m]) > ignoring (state) (5 * raft_host_replicas{state="all"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The shards on {{ $labels.instance }} have averaged over five new leaders each in 15 minutes"
          description: "Look for a host that comes and goes, or an election timeout that is too short."

      - alert: RaftHostReconfigurationStuck
        expr: raft_host_replicas{state=~"catch_up|joint"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had replicas in the phase {{ $labels.state }} for an hour"
          description: "`raft-host status` shows what each move waits for. A joint shard needs both its majorities."

      - alert: RaftHostBacklog
        expr: raft_host_queue_size_bytes{queue!="retained"} > 48 * 2^20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue {{ $labels.queue }} on {{ $labels.instance }} holds {{ $value | humanize1024 }}B"
          description: "At 64 or 128 MiB, by the queue, the host holds writes back."

      - alert: RaftHostPacketLoss
        expr: |
          rate(raft_host_quic_packets_lost_total[5m]) / rate(raft_host_quic_packets_sent_total[5m]) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the packets from {{ $labels.instance }} to {{ $labels.address }} are lost"
          description: "Check the network, and the size of the receiver's UDP buffers."

      - alert: RaftHostCertificateExpiring
        expr: raft_host_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.use }} certificate on {{ $labels.instance }} has {{ $value | humanizeDuration }} left"
          description: "Replace its files, which needs no restart. `raft-host host credentials` shows every host's."
