# Prometheus rules for dcgm-exporter and node-exporter.
#
# With dcgm-exporter collecting every 10 s (--collect-interval=10000), a scrape every 15 s, these
# intervals and alertmanager.yml, a GPU fault arrives within 45 s and any other within 5 min.
# dcgm-exporter has to be told to export the ECC, remapping and NVLink fields used here.
#
# trainkeep reads the labels `cause` and `ends_fault`, and the annotation `pending_for`.
groups:
  - name: trainkeep-gpu
    interval: 10s
    rules:
      # The gauge holds the last code for ever, so fire on a new value, with the code as a label.
      # Each new pod or job on a GPU starts a new series, so compare by the GPU and the code alone.
      - alert: GpuXid
        expr: |
          count_values without (
            err_code, err_msg, hpc_job, pod, pod_uid, namespace, container,
            exported_pod, exported_namespace, exported_container
          ) ("xid", DCGM_FI_DEV_XID_ERRORS > 0)
          unless on (UUID, xid)
            count_values by (UUID) ("xid", last_over_time(DCGM_FI_DEV_XID_ERRORS[2m] offset 5m))
          # After a gap in scraping, an old code would look new.
          and on (UUID) DCGM_FI_DEV_GPU_UTIL offset 5m
        annotations:
          description: "GPU {{ $labels.gpu }} ({{ $labels.UUID }}) reported Xid {{ $labels.xid }}."

      - alert: GpuDoubleBitEcc
        expr: increase(DCGM_FI_DEV_ECC_DBE_VOL_TOTAL[5m]) > 0
        labels: {cause: gpu_memory}
        annotations:
          summary: "Uncorrectable ECC error in GPU {{ $labels.gpu }}"

      - alert: GpuRowRemapFailed
        expr: |
          max without (
            hpc_job, pod, pod_uid, namespace, container,
            exported_pod, exported_namespace, exported_container
          ) (DCGM_FI_DEV_ROW_REMAP_FAILURE) > 0
        labels: {cause: gpu_memory, ends_fault: "true"}
        annotations:
          summary: "GPU {{ $labels.gpu }} failed to remap a memory row"

      - alert: NvlinkRecoveryErrors
        expr: increase(DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL[5m]) > 0
        labels: {cause: nvlink, ends_fault: "false"}
        annotations:
          summary: "NVLink errors on GPU {{ $labels.gpu }}"

  - name: trainkeep-node
    interval: 15s
    rules:
      # Busy a while ago, and now holding memory but doing nothing. A rank that spins inside a
      # collective shows 100%, so this finds the rank that the others are waiting for.
      - alert: GpuIdle
        expr: |
          DCGM_FI_DEV_GPU_UTIL < 5
          and DCGM_FI_DEV_FB_USED > 1024
          and avg_over_time(DCGM_FI_DEV_GPU_UTIL[1h]) > 20
        for: 4m
        labels: {cause: hang}
        annotations:
          summary: GPUs are allocated and idle
          pending_for: 4m

      - alert: InfinibandLinkDown
        expr: increase(node_infiniband_link_downed_total[2m]) > 0 or
          (node_infiniband_state_id != 4 and max_over_time(node_infiniband_state_id[7d]) == 4)
        labels: {cause: network}
        annotations:
          summary: "InfiniBand port {{ $labels.device }}/{{ $labels.port }} went down"

      - alert: HostUncorrectableMemory
        expr: increase(node_edac_uncorrectable_errors_total[5m]) > 0
        labels: {cause: host, ends_fault: "false"}
        annotations:
          summary: Uncorrectable DIMM error

      - alert: NodeDown
        expr: up{job="node"} == 0
        for: 2m
        labels: {cause: host}
        annotations:
          summary: The node does not answer
          pending_for: 2m

      # Busy all the time and yet moving under 10 MB/s. Set the floor to suit your storage.
      - alert: StorageBandwidthLow
        expr: |
          rate(node_disk_io_time_seconds_total[1m]) > 0.9
          and rate(node_disk_read_bytes_total[1m]) + rate(node_disk_written_bytes_total[1m]) < 10e6
        for: 3m
        labels: {cause: storage}
        annotations:
          summary: "Disk {{ $labels.device }} is saturated and slow"
          pending_for: 3m

      - alert: SharedStorageUnreachable
        expr: node_filesystem_device_error{fstype=~"nfs4?|lustre|gpfs|beegfs|wekafs|ceph"} == 1
        for: 2m
        labels: {cause: storage}
        annotations:
          summary: "{{ $labels.mountpoint }} does not answer"
          pending_for: 2m
