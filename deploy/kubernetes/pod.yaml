# What the pods of all roles have in common.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # They would add variables whose names begin with TIDEGATE_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tidegate
          image: tidegate
          envFrom:
            - configMapRef: {name: tidegate}
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: grpc, containerPort: 7400}
          readinessProbe:
            httpGet: {path: /_tidegate/ready, port: grpc}
            periodSeconds: 2
            timeoutSeconds: 2
          # Not the readiness page: a restart does not help a role that waits for its peers.
          livenessProbe:
            tcpSocket: {port: grpc}
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /run/tidegate, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: tidegate-token, defaultMode: 0400}
