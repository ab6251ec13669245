# State servers on etcd, and the listing of llm's Pods in them. See guides/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata: {name: state}
spec:
  replicas: 2
  selector:
    matchLabels: {app: state}
  template:
    metadata:
      labels: {app: state}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: state
          image: registry.example/trio-longpoll
          args: [serve, "--etcd=http://etcd:2379", --bind=0.0.0.0, --allow-plaintext]
          envFrom: [{secretRef: {name: state}}]
          ports: [{name: http, containerPort: 7411}]
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
---
apiVersion: v1
kind: Service
metadata: {name: state}
spec:
  selector: {app: state}
  ports: [{port: 7411, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm-discovery}
spec:
  replicas: 2
  selector:
    matchLabels: {app: llm-discovery}
  template:
    metadata:
      labels: {app: llm-discovery}
    spec:
      serviceAccountName: llm-discovery
      containers:
        - name: discover
          image: registry.example/trio-longpoll
          args: [discover, llm, "k8s+http://llm:8000", "--url=http://state:7411", --allow-plaintext]
          envFrom: [{secretRef: {name: state}}]
