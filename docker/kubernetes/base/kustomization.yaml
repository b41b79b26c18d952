# Replicas that share a bucket, behind a router. docs/fleet.md shows the overlay and the Secret to add.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - replicas.yaml
  - router.yaml

# A generated name changes with the contents, so an edit rolls the pods.
configMapGenerator:
  - name: snapserve
    envs: [settings.env]
  - name: snapserve-router
    files: [haproxy.cfg]
