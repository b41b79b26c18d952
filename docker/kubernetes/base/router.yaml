# What clients call. A Service alone cannot keep a conversation on one replica.
apiVersion: v1
kind: Service
metadata:
  name: snapserve
spec:
  selector: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 30000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snapserve-router
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The image's stop signal lets open requests end.
      terminationGracePeriodSeconds: 130
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: router}
      containers:
        - name: haproxy
          image: docker.io/library/haproxy:3.2-alpine
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # In full, because HAProxy does not try search domains.
            - name: REPLICAS
              value: snapserve-replicas.$(POD_NAMESPACE).svc.cluster.local
          ports:
            - {name: http, containerPort: 30000}
            - {name: probe, containerPort: 30001}
          livenessProbe:
            httpGet: {path: /router_health, port: probe}
          # A replica answers this one, so a new router takes no traffic before it has found them.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 900
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            # This goes with maxconn in haproxy.cfg.
            limits: {memory: 5Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: snapserve-router}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: snapserve-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: snapserve, app.kubernetes.io/component: router}
