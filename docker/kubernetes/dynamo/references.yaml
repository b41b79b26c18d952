# Tells kustomize where a SnapshotJob names the generated ConfigMap.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: SnapshotJob
        path: spec/podTemplate/spec/containers/envFrom/configMapRef/name
