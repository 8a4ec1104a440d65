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
