# vllm-router, which finds the engines' pods by their labels.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: watch-pods
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: watch-pods}
subjects:
  - {kind: ServiceAccount, name: router}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  selector:
    matchLabels: {app: altkv, role: router}
  template:
    metadata:
      labels: {app: altkv, role: router}
    spec:
      serviceAccountName: router
      containers:
        - name: router
          image: example.com/vllm-altkv
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --vllm-pd-disaggregation
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --prefill-selector
            - app=altkv
            - role=prefill
            - --decode-selector
            - app=altkv
            - role=decode
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
---
apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app: altkv, role: router}
  ports:
    - {port: 8000}
