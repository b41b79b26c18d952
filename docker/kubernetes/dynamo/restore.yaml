apiVersion: apps/v1
kind: Deployment
metadata:
  name: snapserve
spec:
  template:
    metadata:
      annotations:
        nvidia.com/restore-from: snapserve-1
    spec:
      securityContext:
        # The agent's chart installs it. CRIU cannot capture an io_uring.
        seccompProfile: {type: Localhost, localhostProfile: profiles/block-iouring.json}
      containers:
        - name: main
          env:
            - {name: SNAPSHOT_CONTROL_DIR, value: /snapshot-control}
            # Where the agent's proxy does not replace the entry point, it loads nothing and waits.
            - {name: SNAPSHOT_RESTORE_STANDBY, value: "1"}
          # Written once the restored server listens. The other two probes then take over.
          startupProbe:
            httpGet: null
            exec: {command: [cat, /snapshot-control/snapserve-restore-ready]}
            periodSeconds: 1
            failureThreshold: 1800
          securityContext:
            # The agent unpacks the captured pod's changes into it.
            readOnlyRootFilesystem: false
          volumeMounts:
            - {name: snapshot-control, mountPath: /snapshot-control, subPath: main}
      volumes:
        - name: snapshot-control
          emptyDir: {}
        - name: models
          emptyDir: null
          persistentVolumeClaim: {claimName: snapserve-models}
