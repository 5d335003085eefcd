apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - replicas.yaml
  - router.yaml

# For a model that needs two GPUs:
# patches:
#   - path: tensor-parallel.yaml

# Set each newName to where you pushed the Dockerfile's gpu and router targets.
images:
  - name: lookup-server
    newName: registry.example.com/lookup-server
    newTag: 0.1.0
  - name: lookup-router
    newName: registry.example.com/lookup-router
    newTag: 0.1.0

# Any flag of `lookup serve`, as LOOKUP_<FLAG>. A change rolls the replicas.
configMapGenerator:
  - name: lookup
    literals:
      - LOOKUP_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
