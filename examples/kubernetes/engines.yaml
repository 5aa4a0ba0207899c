# A prefill and a decode engine. The image needs vLLM and altkv. See docs/operating.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  selector:
    matchLabels: {app: altkv, role: prefill}
  template:
    metadata:
      labels: {app: altkv, role: prefill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150  # preStop and --shutdown-timeout, with some to spare
      containers:
        - name: vllm
          image: example.com/vllm-altkv
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --tensor-parallel-size=2
            - --shutdown-timeout=130
            - --kv-transfer-config
            - >-
              {"kv_connector": "AltKVConnector", "kv_role": "kv_producer",
              "kv_connector_extra_config": {"transfer_mode": "push", "first_port": 5700}}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: ALTKV_SECRET_FILE, value: /etc/altkv/secret}
            - {name: UCX_TCP_PORT_RANGE, value: 5800-5899}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          resources:
            limits: {nvidia.com/gpu: 2}  # add your cluster's RDMA or EFA devices
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          lifecycle:
            preStop: {sleep: {seconds: 10}}  # for the router to drop this pod first
          volumeMounts:
            - {name: secret, mountPath: /etc/altkv, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secret, secret: {secretName: altkv}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  selector:
    matchLabels: {app: altkv, role: decode}
  template:
    metadata:
      labels: {app: altkv, role: decode}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150  # preStop and --shutdown-timeout, with some to spare
      containers:
        - name: vllm
          image: example.com/vllm-altkv
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --tensor-parallel-size=2
            - --shutdown-timeout=130
            - --kv-transfer-config
            - >-
              {"kv_connector": "AltKVConnector", "kv_role": "kv_consumer",
              "kv_load_failure_policy": "recompute"}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: ALTKV_SECRET_FILE, value: /etc/altkv/secret}
            - {name: UCX_TCP_PORT_RANGE, value: 5800-5899}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          resources:
            limits: {nvidia.com/gpu: 2}  # add your cluster's RDMA or EFA devices
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          lifecycle:
            preStop: {sleep: {seconds: 10}}  # for the router to drop this pod first
          volumeMounts:
            - {name: secret, mountPath: /etc/altkv, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secret, secret: {secretName: altkv}}
        - {name: shm, emptyDir: {medium: Memory}}
