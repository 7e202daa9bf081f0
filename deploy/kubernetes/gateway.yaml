apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidegate-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      containers:
        - name: tidegate
          args:
            - serve
            - gateway
            - --config=/etc/tidegate/gateway.toml
            - --journal=tidegate-journal-0.tidegate-journal:7400,tidegate-journal-1.tidegate-journal:7400,tidegate-journal-2.tidegate-journal:7400
            - --resource-manager=tidegate-manager-0.tidegate-manager:7400,tidegate-manager-1.tidegate-manager:7400
            - --threads=2
          resources:
            requests: {cpu: 500m, memory: 128Mi}
          securityContext: {readOnlyRootFilesystem: true}
          # Gives the service time to stop sending new connections here.
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
          volumeMounts:
            - {name: config, mountPath: /etc/tidegate, readOnly: true}
      volumes:
        - name: config
          configMap: {name: tidegate-gateway}
---
apiVersion: v1
kind: Service
metadata:
  name: tidegate-gateway
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tidegate-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
