# A gateway in front of the Service llm. See guides/kubernetes.md.
apiVersion: v1
kind: ServiceAccount
metadata: {name: llm-discovery}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: llm-discovery}
rules:
  - {apiGroups: [""], resources: [services], resourceNames: [llm], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: llm-discovery}
subjects: [{kind: ServiceAccount, name: llm-discovery}]
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: llm-discovery}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  replicas: 2
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      serviceAccountName: llm-discovery
      terminationGracePeriodSeconds: 40
      containers:
        - name: gateway
          image: registry.example/trio-longpoll
          args: [gateway, llm, "--replica=k8s+http://llm:8000", --bind=0.0.0.0, --allow-plaintext]
          envFrom: [{secretRef: {name: gateway}}]
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: "1", memory: 256Mi}
          readinessProbe:
            httpGet: {path: /_gateway/ready, port: http}
          livenessProbe:
            httpGet: {path: /_gateway/health, port: http}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  ports: [{port: 80, targetPort: http}]
