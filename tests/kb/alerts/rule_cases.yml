# For `promtool test rules`. Every fault begins at 20m.
rule_files: [../../../examples/alerts/rules.yml]
evaluation_interval: 5s
tests:
  - interval: 15s
    input_series:
      - {series: 'DCGM_FI_DEV_XID_ERRORS{gpu="0",UUID="a"}', values: "0x79 79x80"}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{gpu="1",UUID="b"}', values: "31x160"}
      - {series: 'DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="a"}', values: "99x79 0x80"}
      - {series: 'DCGM_FI_DEV_GPU_UTIL{gpu="1",UUID="b"}', values: "0x160"}
      - {series: 'DCGM_FI_DEV_FB_USED{gpu="0",UUID="a"}', values: "70000x160"}
      - {series: 'DCGM_FI_DEV_FB_USED{gpu="1",UUID="b"}', values: "70000x160"}
      - {series: 'DCGM_FI_DEV_ECC_DBE_VOL_TOTAL{gpu="0"}', values: "0x79 1x80"}
      - {series: 'DCGM_FI_DEV_ROW_REMAP_FAILURE{gpu="0"}', values: "0x79 1x80"}
      - {series: 'DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL{gpu="0"}', values: "0x79 1x80"}
      - {series: 'node_infiniband_state_id{port="1"}', values: "4x79 1x80"}
      - {series: 'node_infiniband_state_id{port="unused"}', values: "1x160"}
      - {series: 'node_edac_uncorrectable_errors_total', values: "0x79 1x80"}
      - {series: 'up{job="node"}', values: "1x79 0x80"}
      - {series: 'node_disk_io_time_seconds_total', values: "0x79 15+15x80"}
      - {series: 'node_disk_read_bytes_total', values: "0+1000x160"}
      - {series: 'node_disk_written_bytes_total', values: "0+1000x160"}
      - {series: 'node_filesystem_device_error{fstype="lustre"}', values: "0x79 1x80"}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 19m
        exp_samples: []
      - expr: count by (alertname, xid) (ALERTS{alertstate="firing", gpu="0"})
        eval_time: 20m10s
        exp_samples:
          - {labels: '{alertname="GpuXid", xid="79"}', value: 1}
          - {labels: '{alertname="GpuDoubleBitEcc"}', value: 1}
          - {labels: '{alertname="GpuRowRemapFailed"}', value: 1}
          - {labels: '{alertname="NvlinkRecoveryErrors"}', value: 1}
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 24m15s
        exp_samples: [{value: 10}]
      - expr: ALERTS{alertname="GpuXid"}
        eval_time: 26m
        exp_samples: []

  # New pods come at 20m. GPU a has had its Xid all along, b gets one at 19m, and c with its new pod.
  - interval: 15s
    input_series:
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="a",pod="old",namespace="x"}', values: "79x79 stale"}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="a",pod="new",team="y"}', values: "_x80 79x80"}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="b",hpc_job="7"}', values: "0x75 48x3 stale"}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="b",hpc_job="8"}', values: "_x80 48x80"}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="c",pod="old"}', values: "31x79 stale"}
      - {series: 'DCGM_FI_DEV_XID_ERRORS{UUID="c",pod="new"}', values: "_x80 79x80"}
      - {series: 'DCGM_FI_DEV_ROW_REMAP_FAILURE{UUID="d",pod="old"}', values: "1x79 stale"}
      - {series: 'DCGM_FI_DEV_ROW_REMAP_FAILURE{UUID="d",pod="new"}', values: "_x80 1x80"}
      - {series: 'DCGM_FI_DEV_GPU_UTIL{UUID="a"}', values: "99x160"}
      - {series: 'DCGM_FI_DEV_GPU_UTIL{UUID="b"}', values: "99x160"}
      - {series: 'DCGM_FI_DEV_GPU_UTIL{UUID="c"}', values: "99x160"}
    promql_expr_test:
      # The value is when each alert began: none began again with a new pod.
      - expr: sum by (alertname, UUID, xid) (ALERTS_FOR_STATE)
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="GpuXid", UUID="b", xid="48"}', value: 1140}
          - {labels: '{alertname="GpuXid", UUID="c", xid="79"}', value: 1200}
          - {labels: '{alertname="GpuRowRemapFailed", UUID="d"}', value: 0}
