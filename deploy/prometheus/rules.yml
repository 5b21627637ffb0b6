# Each job is one set of replicas, and its name starts with "blockgemm".
groups:
  - name: blockgemm
    rules:
      - alert: BlockgemmNoReplicaReady
        expr: max by (job) (blockgemm_ready or 0 * up{job=~"blockgemm.*"}) == 0 or absent(up{job=~"blockgemm.*"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No server is taking calls.

      - alert: BlockgemmReplicaDown
        expr: avg_over_time(up{job=~"blockgemm.*"}[5m]) < 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The server is down or keeps restarting. The last line of its log says why.

      - alert: BlockgemmReplicaNotReady
        expr: blockgemm_ready == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The server is still loading its store, or is stuck draining.

      - alert: BlockgemmCallsFailing
        expr: |
          sum by (job, instance) (rate(blockgemm_calls_total{code=~"UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL"}[5m]))
            / sum by (job, instance) (rate(blockgemm_calls_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of calls fail through no fault of their callers. Add replicas if the queue is long.

      - alert: BlockgemmCallsWaiting
        expr: |
          histogram_quantile(0.99, sum by (job, instance, le) (rate(blockgemm_gemm_duration_seconds_bucket{stage="queue"}[5m]))) > 0.05
            or histogram_quantile(0.99, sum by (job, instance, le) (rate(blockgemm_ffn_duration_seconds_bucket{stage="queue"}[5m]))) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One call in a hundred waits over 50 ms for the device.

      - alert: BlockgemmDeviceSaturated
        expr: sum by (job, instance) (rate(blockgemm_device_busy_seconds_total[5m])) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The device is over 90% busy. `blockgemm top` says with which weights, and whether they could be faster.

      # A code's series starts with its first failure, which increase() alone would miss.
      - alert: BlockgemmUploadsFailing
        expr: |
          increase(blockgemm_rpcs_total{method=~"Upload.*", code=~"RESOURCE_EXHAUSTED|INTERNAL"}[15m]) > 0
            or (blockgemm_rpcs_total{method=~"Upload.*", code=~"RESOURCE_EXHAUSTED|INTERNAL"}
              unless blockgemm_rpcs_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: An upload found no room on the device, or the store's disk is full or failing.

      - alert: BlockgemmWeightMemoryNearlyFull
        expr: blockgemm_weight_bytes / blockgemm_weight_limit_bytes > 0.95
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Weights take over 95% of their limit, and replacing one needs room for both copies.

      - alert: BlockgemmReplicasDiffer
        expr: stddev by (job) (blockgemm_weights and blockgemm_ready == 1) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The replicas hold different numbers of weights. Repeat the uploads or deletes that one missed.

      - alert: BlockgemmBuildsDiffer
        expr: count by (job) (count by (job, build) (blockgemm_server_info)) > 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The replicas run different builds, which may give different bits. Finish the rollout.

      - alert: BlockgemmStoreCorrupt
        expr: blockgemm_store_corrupt_entries_total > 0
        labels: { severity: critical }
        annotations:
          summary: A stored entry is corrupt and is not served. The log of the server's start names it.

      - alert: BlockgemmKernelFamilyDisabled
        expr: blockgemm_kernel_families_disabled > 0
        labels: { severity: warning }
        annotations:
          summary: A family of kernels failed the self-test, so slower ones are serving its calls.

      - alert: BlockgemmDeviceDegraded
        expr: blockgemm_device_degraded > 0
        labels: { severity: critical }
        annotations:
          summary: The server passed over its GPU, or lacks a library for it. The log of its start says why.

      - alert: BlockgemmReloadFailed
        expr: blockgemm_reload_failed > 0
        labels: { severity: warning }
        annotations:
          summary: New tokens or certificates were bad, so the old ones are still in force. The log says why.

      - alert: BlockgemmCallersRefused
        expr: sum by (job) (rate(blockgemm_rpcs_total{code=~"UNAUTHENTICATED|PERMISSION_DENIED"}[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Callers keep presenting tokens that are missing, wrong or not allowed to change weights.
