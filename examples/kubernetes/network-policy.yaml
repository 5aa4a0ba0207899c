# All that may reach the engines. `monitoring` is Prometheus's namespace.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engines
spec:
  podSelector:
    matchLabels: {app: altkv}
    matchExpressions:
      - {key: role, operator: In, values: [prefill, decode]}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: altkv, role: router}}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
      ports:
        - {port: 8000}
    - from:
        - podSelector: {matchLabels: {app: altkv, role: decode}}
      ports:
        - {port: 5700, endPort: 5702}  # prefill's two ranks, and its directory
    - from:
        - podSelector: {matchLabels: {app: altkv, role: prefill}}
        - podSelector: {matchLabels: {app: altkv, role: decode}}
      ports:
        - {port: 5800, endPort: 5899}  # UCX
