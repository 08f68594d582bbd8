# For `promtool test rules`. A series has one value a minute: `1x9` is ten ones.
rule_files:
  - alerts.yml

tests:
  - name: the server is away for a moment, and then for good
    interval: 1m
    input_series:
      - {series: 'up{job="hone"}', values: 1 0 0 1 0x9}
      - {series: 'up{job="other"}', values: 0x14}
    alert_rule_test:
      - {alertname: HoneServerDown, eval_time: 2m}
      - {alertname: HoneServerDown, eval_time: 5m}
      - alertname: HoneServerDown
        eval_time: 6m
        exp_alerts: &down
          - exp_labels: {severity: critical, job: hone}
            exp_annotations:
              summary: The server does not answer. Read its log.

  - name: a worker comes whose card gets a kernel wrong
    interval: 1m
    input_series:
      - {series: 'hone_gpu_kernel_fallback{worker="w",device="cuda:1",kernel="rope"}', values: _ _ 1 1}
    alert_rule_test:
      - {alertname: HoneKernelFallback, eval_time: 1m}
      - alertname: HoneKernelFallback
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, worker: w, device: "cuda:1", kernel: rope}
            exp_annotations:
              summary: >-
                rope failed the self-test on cuda:1 of w, so its jobs are slower. Run `hone doctor --device cuda:1` there.

  - name: the database restarts, and later stays away
    interval: 1m
    input_series:
      - {series: hone_storage_up, values: 1 0 1 0 0}
    alert_rule_test:
      - {alertname: HoneStorageAway, eval_time: 2m}
      - alertname: HoneStorageAway
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A server cannot write to its database or its bucket. Its log says why.

  - name: jobs start through one of two servers
    interval: 1m
    input_series:
      - {series: 'hone_jobs{instance="a",state="QUEUED"}', values: 1x400}
      - {series: 'hone_attempts_started_total{instance="a"}', values: 0x400}
      - {series: 'hone_attempts_started_total{instance="b"}', values: 0+1x400}
    alert_rule_test:
      - {alertname: HoneQueueSlow, eval_time: 390m}

  - name: nothing scrapes the server
    alert_rule_test:
      - {alertname: HoneServerDown, eval_time: 2m, exp_alerts: *down}

  - name: a fleet rests at zero, a job comes, and a worker comes late
    interval: 1m
    input_series:
      - {series: 'hone_jobs{state="PREPARING"}', values: 0x19 1x59}
      - {series: 'hone_jobs{state="PAUSED"}', values: 1x79}
      - {series: 'hone_devices{state="free"}', values: 0x69 1x9}
      - {series: hone_attempts_started_total, values: 0x79}
    alert_rule_test:
      - {alertname: HoneNoWorkers, eval_time: 19m}
      - {alertname: HoneNoWorkers, eval_time: 29m}
      - alertname: HoneNoWorkers
        eval_time: 30m
        exp_alerts: &no-workers
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Jobs wait, and no worker takes any. See `hone workers`.
      - {alertname: HoneQueueStuck, eval_time: 69m}
      - {alertname: HoneNoWorkers, eval_time: 70m}

  - name: every worker is drained
    interval: 1m
    input_series:
      - {series: 'hone_jobs{state="QUEUED"}', values: 1x10}
      - {series: 'hone_devices{state="free"}', values: 0x10}
      - {series: 'hone_devices{state="drained"}', values: 2x10}
    alert_rule_test:
      - {alertname: HoneNoWorkers, eval_time: 10m, exp_alerts: *no-workers}

  - name: no worker suits a job, until one does
    interval: 1m
    input_series:
      - {series: 'hone_jobs{state="QUEUED"}', values: 1x39 0x9}
      - {series: 'hone_devices{state="free"}', values: 1x49}
      - {series: hone_attempts_started_total, values: 7x39 8x9}
    alert_rule_test:
      - {alertname: HoneQueueStuck, eval_time: 29m}
      - alertname: HoneQueueStuck
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Jobs wait beside a free device. `hone status JOB` says why.
      - {alertname: HoneQueueStuck, eval_time: 40m}

  - name: the queue is never empty, but moves
    interval: 1m
    input_series:
      - {series: 'hone_jobs{state="QUEUED"}', values: 5x400}
      - {series: 'hone_devices{state="free"}', values: 1x400}
      - {series: hone_attempts_started_total, values: 0+1x400}
    alert_rule_test:
      - {alertname: HoneQueueStuck, eval_time: 400m}
      - {alertname: HoneQueueSlow, eval_time: 400m}

  - name: long jobs hold every device
    interval: 1m
    input_series:
      - {series: 'hone_jobs{state="QUEUED"}', values: 5x400}
      - {series: 'hone_devices{state="free"}', values: 0x400}
      - {series: 'hone_devices{state="busy"}', values: 2x400}
      - {series: hone_attempts_started_total, values: 2x400}
    alert_rule_test:
      - {alertname: HoneNoWorkers, eval_time: 400m}
      - {alertname: HoneQueueStuck, eval_time: 400m}
      - {alertname: HoneQueueSlow, eval_time: 359m}
      - alertname: HoneQueueSlow
        eval_time: 365m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: No queued job has started for six hours. Add workers.

  - name: one job hangs until the server takes it back, and one only has slow steps
    interval: 1m
    input_series:
      - {series: 'hone_job_standstill_seconds{job_id="1"}', values: 0+60x10 stale}
      - {series: 'hone_job_standstill_seconds{job_id="2"}', values: 0+60x3 0+60x3 0+60x3}
    alert_rule_test:
      - {alertname: HoneJobStalled, eval_time: 5m}
      - alertname: HoneJobStalled
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: "1"}
            exp_annotations:
              summary: Job 1 makes no progress. Read its worker's log.
      - {alertname: HoneJobStalled, eval_time: 11m}

  - name: two attempts break, and then a third, among many that end for harmless reasons
    interval: 1m
    input_series:
      - {series: 'hone_attempts_total{outcome="crashed"}', values: 0x69 2x79}
      - {series: 'hone_attempts_total{outcome="worker_lost"}', values: 0x79 1x69}
      - {series: 'hone_attempts_total{outcome="job_fault"}', values: 0+1x149}
      - {series: 'hone_attempts_total{outcome="worker_stopped"}', values: 0+1x149}
      - {series: 'hone_attempts_total{outcome="preempted"}', values: 0+1x149}
    alert_rule_test:
      - {alertname: HoneRepeatedFailures, eval_time: 79m}
      - alertname: HoneRepeatedFailures
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Three or more attempts broke within an hour. The server's log has the reasons.
      - {alertname: HoneRepeatedFailures, eval_time: 135m}

  - name: disks fill
    interval: 1m
    input_series:
      - {series: hone_storage_size_bytes, values: 100x19}
      - {series: hone_storage_free_bytes, values: 11x9 5x9}
      - {series: 'hone_worker_disk_size_bytes{worker="full"}', values: 200x19}
      - {series: 'hone_worker_disk_free_bytes{worker="full"}', values: 22x9 8x9}
      - {series: 'hone_worker_disk_size_bytes{worker="small"}', values: 10x19}
      - {series: 'hone_worker_disk_free_bytes{worker="small"}', values: 8x19}
    alert_rule_test:
      - {alertname: HoneServerDiskLow, eval_time: 14m}
      - {alertname: HoneWorkerDiskLow, eval_time: 14m}
      - alertname: HoneServerDiskLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The server's disk is 5% free. Delete jobs.
      - alertname: HoneWorkerDiskLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, worker: full}
            exp_annotations:
              summary: The disk of full is 4% free. Lower its --cache_size.
