apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tidegate-journal
spec:
  replicas: 3
  serviceName: tidegate-journal
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: journal}
  template:
    metadata:
      labels: {app.kubernetes.io/component: journal}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: journal}
      containers:
        - name: tidegate
          args:
            - serve
            - journal
            - --data-dir=/var/lib/tidegate/data
            - --peers=tidegate-journal-0.tidegate-journal:7400,tidegate-journal-1.tidegate-journal:7400,tidegate-journal-2.tidegate-journal:7400
            - --advertise=$(POD).tidegate-journal:7400
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: data, mountPath: /var/lib/tidegate}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tidegate-journal
spec:
  clusterIP: None
  # A pod becomes ready only after its peers have reached it by name.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: journal}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tidegate-journal
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: journal}
