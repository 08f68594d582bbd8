groups:
  - name: hone
    rules:
      - alert: HoneServerDown
        expr: up{job="hone"} == 0 or absent(up{job="hone"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The server does not answer. Read its log.

      - alert: HoneStorageAway
        expr: hone_storage_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A server cannot write to its database or its bucket. Its log says why.

      # A fleet that scales to zero has no workers at rest, so this needs a job that waits.
      - alert: HoneNoWorkers
        expr: |
          sum without (state) (hone_jobs{state=~"PREPARING|QUEUED"}) > 0
          and sum without (state) (hone_devices{state!="drained"}) == 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Jobs wait, and no worker takes any. See `hone workers`.

      - alert: HoneQueueStuck
        expr: |
          sum without (state) (hone_jobs{state=~"PREPARING|QUEUED"}) > 0
          and ignoring (state) hone_devices{state="free"} > 0
          and ignoring (instance) sum without (instance) (increase(hone_attempts_started_total[5m])) == 0
          unless hone_preparations > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Jobs wait beside a free device. `hone status JOB` says why.

      - alert: HoneQueueSlow
        expr: |
          sum without (state) (hone_jobs{state="QUEUED"}) > 0
          and ignoring (instance) sum without (instance) (increase(hone_attempts_started_total[5m])) == 0
        for: 6h
        labels:
          severity: info
        annotations:
          summary: No queued job has started for six hours. Add workers.

      # By default the server queues such a job again after 600 s.
      - alert: HoneJobStalled
        expr: hone_job_standstill_seconds > 240
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_id }} makes no progress. Read its worker's log.

      # A job_fault is its owner's to mend. `increase` extrapolates, so three is "over 2.5".
      - alert: HoneRepeatedFailures
        expr: |
          sum without (outcome, instance) (increase(
            hone_attempts_total{outcome=~"crashed|stalled|worker_lost|storage_full|damaged_file"}[1h]
          )) > 2.5
        labels:
          severity: warning
        annotations:
          summary: Three or more attempts broke within an hour. The server's log has the reasons.

      - alert: HoneServerDiskLow
        expr: hone_storage_free_bytes / hone_storage_size_bytes < 0.1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The server's disk is {{ $value | humanizePercentage }} free. Delete jobs.

      - alert: HoneKernelFallback
        expr: hone_gpu_kernel_fallback > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.kernel }} failed the self-test on {{ $labels.device }} of {{ $labels.worker }},
            so its jobs are slower. Run `hone doctor --device {{ $labels.device }}` there.

      - alert: HoneWorkerDiskLow
        expr: hone_worker_disk_free_bytes / hone_worker_disk_size_bytes < 0.1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            The disk of {{ $labels.worker }} is {{ $value | humanizePercentage }} free.
            Lower its --cache_size.
