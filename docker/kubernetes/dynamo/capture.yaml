# Loads the model, warms up, and is captured as a PodSnapshot of this name. It cannot be edited:
# for a new image or new settings, give it a new name here and in restore.yaml.
apiVersion: nvidia.com/v1alpha1
kind: SnapshotJob
metadata:
  name: snapserve-1
spec:
  podSnapshotTemplate:
    targetContainers: [main]
  # kustomization.yaml copies in the replicas' volumes, resources and security contexts.
  podTemplate:
    metadata:
      labels: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: capture}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: main
          image: snapserve
          args: [serve]
          envFrom:
            - configMapRef: {name: snapserve}
          env:
            - {name: SNAPSHOT_CONTROL_DIR, value: /snapshot-control}
          readinessProbe:
            exec: {command: [cat, /snapshot-control/ready-for-snapshot]}
            periodSeconds: 1
