# A restored pod downloads nothing. It must find the very file that the captured pod had open.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: snapserve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
