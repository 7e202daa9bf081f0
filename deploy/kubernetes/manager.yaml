# It keeps nothing on disk. A StatefulSet gives it the names that other roles list.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tidegate-manager
spec:
  replicas: 2
  serviceName: tidegate-manager
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: manager}
  template:
    metadata:
      labels: {app.kubernetes.io/component: manager}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: manager}
      containers:
        - name: tidegate
          args:
            - serve
            - resource-manager
            - --journal=tidegate-journal-0.tidegate-journal:7400,tidegate-journal-1.tidegate-journal:7400,tidegate-journal-2.tidegate-journal:7400
            - --advertise=$(POD).tidegate-manager:7400
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext: {readOnlyRootFilesystem: true}
---
apiVersion: v1
kind: Service
metadata:
  name: tidegate-manager
spec:
  clusterIP: None
  # A pod becomes ready only after its peers have reached it by name.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: manager}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tidegate-manager
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: manager}
