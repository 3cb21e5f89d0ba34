# Set the image, the broker, and the storage class of the model's volume. Only the refresh job mounts the key
# that the model was trained with:
#   kubectl create secret generic poiformer-digest-key --from-file=digest.key=$HOME/.config/poiformer/digest.key
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: poiformer-model
spec:
  # Workers on several nodes read it while train or refresh writes to it, so it needs a shared file system such as NFS.
  accessModes: [ReadWriteMany]
  volumeMode: Filesystem
  resources: {requests: {storage: 10Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: poiformer
  labels: {app: poiformer}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # so that a worker is scraped while it restores
  selector: {app: poiformer}
  ports: [{name: metrics, port: 9464}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: poiformer
spec:
  serviceName: poiformer
  replicas: 2
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenScaled: Delete, whenDeleted: Delete} # erasures are not applied to an unused volume
  selector:
    matchLabels: {app: poiformer}
  template:
    metadata:
      labels: {app: poiformer}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # service links would set POIFORMER_* variables
      terminationGracePeriodSeconds: 15
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: worker
          image: poiformer:0.1.0
          env:
            - {name: POIFORMER_BROKER, value: "kafka:9092"}
            - {name: POIFORMER_MODEL, value: /model}
          ports: [{name: metrics, containerPort: 9464}]
          # /healthz responds before the model is loaded. The startup probe allows 30 minutes for a large restore.
          startupProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 360}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 20, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 3Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: model, mountPath: /model, readOnly: true}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: poiformer-model, readOnly: true}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 50Gi}}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: poiformer-refresh
spec:
  schedule: "17 3 * * *" # the interval must be below the stays topic's retention, or stays are not counted
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      activeDeadlineSeconds: 43200
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
          containers:
            - name: refresh
              image: poiformer:0.1.0
              command: [poiformer, refresh, --model, /model, --out, /model, --broker, "kafka:9092"]
              env: [{name: POIFORMER_KEY_FILE, value: /keys/digest.key}]
              resources:
                requests: {cpu: "1", memory: 3Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts:
                - {name: model, mountPath: /model}
                - {name: key, mountPath: /keys, readOnly: true}
          volumes:
            - name: model
              persistentVolumeClaim: {claimName: poiformer-model}
            - name: key
              secret: {secretName: poiformer-digest-key, defaultMode: 0440}
