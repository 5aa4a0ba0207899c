# Prometheus rules for engines with altkv. See docs/operating.md.
groups:
  - name: altkv
    rules:
      - alert: AltKVDamagedChunk
        expr: >-
          sum by (instance) (increase(vllm:altkv_failures_total{cause="checksum"}[10m]))
          > 0
        labels: {severity: critical}
        annotations:
          summary: A chunk arrived damaged, and its load failed. Check the link and both hosts' memory.
      - alert: AltKVEnginesDoNotFit
        expr: >-
          sum by (instance, cause)
          (increase(vllm:altkv_failures_total{cause="refused"}[5m]) or
          increase(vllm:altkv_failures_total{cause="denied"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Two engines refuse each other. Run altkv doctor --peer on them.
      - alert: AltKVLoadsFail
        expr: >-
          sum by (instance)
          (rate(vllm:altkv_failures_total{direction="receive",cause!="aborted"}[5m])) >
          0.01 * sum by (instance) (rate(vllm:altkv_receive_seconds_count[5m]) or 0 *
          vllm:altkv_pinned_blocks)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than 1 in 100 loads fail. Decode logs why, as "altkv could not load".
      - alert: AltKVPeerStuck
        expr: >-
          vllm:altkv_peers{state="stuck"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A prefill rank has timed out, so requests to it fail at once. Check it and the firewall.
      - alert: AltKVLeasesExpire
        expr: >-
          sum by (instance)
          (increase(vllm:altkv_failures_total{direction="send",cause="expired"}[10m])) >
          0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prefill holds blocks that no decode engine asks for. Check the router.
      - alert: AltKVOverTCP
        expr: >-
          vllm:altkv_peers{transport="tcp"} > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Caches move over TCP. Delete this rule if the hosts have no RDMA.
      - alert: AltKVSlowAfterPrefill
        expr: >-
          histogram_quantile(0.99, sum by (instance, le)
          (rate(vllm:altkv_after_prefill_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Caches wait over a second after prefill. Decode is short of blocks, or the link is slow.
