apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tidegate-executor
spec:
  replicas: 2
  serviceName: tidegate-executor
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/component: executor}
  template:
    metadata:
      labels: {app.kubernetes.io/component: executor}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: executor}
      containers:
        - name: tidegate
          args:
            - serve
            - task-executor
            - --data-dir=/var/lib/tidegate/data
            - --resource-manager=tidegate-manager-0.tidegate-manager:7400,tidegate-manager-1.tidegate-manager:7400
            - --gateway=tidegate-gateway:7400
            - --run-as=tidegate-task
            - --slots=2
            - --advertise=$(POD).tidegate-executor:7400
          resources:
            requests: {cpu: 2, memory: 1Gi}
          # Root only to start tasks as a user who cannot read the token.
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            capabilities: {add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]}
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
  name: tidegate-executor
spec:
  clusterIP: None
  # A pod becomes ready only after its peers have reached it by name.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: executor}
  ports:
    - {name: grpc, port: 7400, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tidegate-executor
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: executor}
