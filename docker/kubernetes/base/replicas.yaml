# The bucket holds what must last, so a pod's disk is only a cache and any pod may replace another.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snapserve
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A new pod may have a model to download.
  progressDeadlineSeconds: 2100
  selector:
    matchLabels: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: replica}
  template:
    metadata:
      labels: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: replica}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "30000"
    spec:
      automountServiceAccountToken: false
      # They would be named SNAPSERVE_*, like the settings.
      enableServiceLinks: false
      # The preStop pause, SNAPSERVE_DRAIN_SECONDS, and time to write every head to the bucket.
      terminationGracePeriodSeconds: 130
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: replica}
      containers:
        - name: main
          image: snapserve
          args: [serve]
          envFrom:
            - configMapRef: {name: snapserve}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_UID
              valueFrom: {fieldRef: {fieldPath: metadata.uid}}
          ports:
            - {name: http, containerPort: 30000}
          # The port opens once the model is loaded.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 900
          # Not /health: the server replaces a dead worker itself, and a pause is no reason to kill it.
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # SIGTERM refuses new requests at once, so the routers must have dropped this pod by then.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "4", memory: 6Gi, ephemeral-storage: 24Gi}
            limits: {memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: models, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: secrets, mountPath: /etc/snapserve, readOnly: true}
      volumes:
        - name: data
          emptyDir: {sizeLimit: 22Gi}
        - name: models
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: secrets
          secret: {secretName: snapserve, defaultMode: 0440}
---
# One address for each ready replica: for the routers, and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: snapserve-replicas
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: replica}
  ports:
    - {name: http, port: 30000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: snapserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: replica}
