# Prometheus alert rules for the output of `gpuctl metrics`. List this file under `rule_files`.
groups:
  - name: gpurun
    rules:
      - alert: GpurunMetricsStale
        expr: time() - gpurun_status_timestamp_seconds > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "gpuctl metrics has not succeeded on {{ $labels.instance }} for over ten minutes."
          description: "The driver may hang, or a policy file may be broken. Run gpuctl doctor there."

      - alert: GpurunGpuUnhealthy
        expr: gpurun_gpu_health_problems > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The driver reports a problem with GPU {{ $labels.gpu }} of {{ $labels.instance }}."
          description: "gpuctl doctor says what it is, and how to fix it."

      - alert: GpurunGpuFailed
        # A GPU that is split into MIG instances is unavailable too, but is healthy.
        expr: gpurun_gpu_state{state="unavailable"} == 1 and ignoring (state) gpurun_gpu_health_problems > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is faulty or cannot be read, and gets no jobs."
          description: "Run gpuctl doctor there."

      - alert: GpurunDoubleBooking
        expr: gpurun_gpu_double_booked == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The jobs on GPU {{ $labels.gpu }} of {{ $labels.instance }} do not fit on it together."
          description: "gpuctl status names the jobs, and the command that ends the later one."

      - alert: GpurunIdleWhileOthersWait
        expr: gpurun_idle_leases > 0 and ignoring (state) gpurun_jobs{state="waiting"} > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Jobs on {{ $labels.instance }} leave their GPUs idle while others wait."
          description: "gpuctl status marks them. To end such jobs automatically, set idle_reclaim."

      - alert: GpurunLongWait
        expr: gpurun_longest_wait_seconds > 24 * 3600
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "A job on {{ $labels.instance }} has waited for over a day."
          description: "gpuctl why ID says what it waits for."

      - alert: GpurunUnmanagedUse
        expr: gpurun_gpu_unmanaged_processes > 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} has been used without gpurun for an hour."
          description: "gpuctl status names the user."

      - alert: GpurunOrphanedJob
        expr: gpurun_jobs{state="orphaned"} > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "A job on {{ $labels.instance }} has lost its keeper, and so has no time limit."
          description: "gpuctl doctor names it."
