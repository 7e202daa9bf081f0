# Make the namespace and the secret `tidegate-token` first. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tidegate
resources:
  - journal.yaml
  - manager.yaml
  - executor.yaml
  - gateway.yaml
labels:
  - pairs: {app.kubernetes.io/name: tidegate}
    includeSelectors: true
patches:
  - path: pod.yaml
    target: {kind: Deployment|StatefulSet}
configMapGenerator:
  - name: tidegate
    literals:
      - TIDEGATE_TOKEN_FILE=/run/tidegate/token
      - TIDEGATE_LOG_FORMAT=json
  - name: tidegate-gateway
    files: [gateway.toml]
images:
  - {name: tidegate, newName: registry.example.com/tidegate, newTag: 0.1.0}
