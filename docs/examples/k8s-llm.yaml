# Your servers: an ordinary Deployment and Service. See guides/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm, trio-longpoll/version: v1}
      annotations: {trio-longpoll/max-ongoing-requests: "8"}
    spec:
      terminationGracePeriodSeconds: 120
      containers:
        - name: server
          image: registry.example/llm:v1
          ports: [{name: http, containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: http}
          # Kubernetes stops a Pod as it tells the gateway, so give the gateway time to hear.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
---
apiVersion: v1
kind: Service
metadata: {name: llm}
spec:
  selector: {app: llm}
  ports: [{port: 8000, targetPort: http}]
