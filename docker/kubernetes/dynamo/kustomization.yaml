# For NVIDIA Dynamo's snapshot agent: one pod is captured, and every replica is restored from it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base
  - capture.yaml
  - models.yaml

patches:
  - path: restore.yaml

configurations:
  - references.yaml

# A restored process is the captured one, so the two pods must have the same shape.
replacements:
  - source: {kind: Deployment, name: snapserve, fieldPath: spec.template.spec.volumes}
    targets:
      - {select: {kind: SnapshotJob}, fieldPaths: [spec.podTemplate.spec.volumes], options: {create: true}}
  - source: {kind: Deployment, name: snapserve, fieldPath: spec.template.spec.securityContext}
    targets:
      - {select: {kind: SnapshotJob}, fieldPaths: [spec.podTemplate.spec.securityContext], options: {create: true}}
  - source: {kind: Deployment, name: snapserve, fieldPath: spec.template.spec.containers.0.securityContext}
    targets:
      - {select: {kind: SnapshotJob}, fieldPaths: [spec.podTemplate.spec.containers.0.securityContext], options: {create: true}}
  - source: {kind: Deployment, name: snapserve, fieldPath: spec.template.spec.containers.0.volumeMounts}
    targets:
      - {select: {kind: SnapshotJob}, fieldPaths: [spec.podTemplate.spec.containers.0.volumeMounts], options: {create: true}}
  - source: {kind: Deployment, name: snapserve, fieldPath: spec.template.spec.containers.0.resources}
    targets:
      - {select: {kind: SnapshotJob}, fieldPaths: [spec.podTemplate.spec.containers.0.resources], options: {create: true}}
