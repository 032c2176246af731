# Set `image` and the two URLs, then:
#   kubectl create secret generic topic-relay --from-literal=admin-token="$(openssl rand -hex 16)"
#   kubectl apply -f packaging/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: topic-relay
data:
  services.json: |
    {
      "id": "edge",
      "diffusion": { "url": "nats://nats:4222" },
      "global": {
        "application": {
          "dataDirectory": "/var/lib/topic-relay",
          "admin": { "listen": "0.0.0.0:8085", "token": "$TOPIC_RELAY_TOKEN" }
        }
      },
      "sharedConfigs": [{
        "sharedConfigName": "hub",
        "config": { "application": { "diffusion": { "url": "mqtts://hub.example.com" } } }
      }],
      "services": [{
        "serviceName": "fx",
        "serviceType": "STREAM_FROM_REMOTE",
        "config": {
          "sharedConfigName": "hub",
          "application": { "onDemandPublication": { "triggerTopicBranch": "fx/" } }
        }
      }]
    }
---
apiVersion: v1
kind: Service
metadata:
  name: topic-relay
spec:
  clusterIP: None
  # Status and metrics matter most while the relay is not ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: topic-relay
  ports:
    - { name: admin, port: 8085 }
---
# A StatefulSet, because the relay finds its sessions at the sources again by the identity in its data directory.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: topic-relay
spec:
  serviceName: topic-relay
  # More than one needs global.application.cluster; without it each replica delivers every message.
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: topic-relay
  template:
    metadata:
      labels:
        app.kubernetes.io/name: topic-relay
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
      containers:
        - name: topic-relay
          image: topic-relay:0.1.0
          args: ["run", "/etc/topic-relay", "--log-json"]
          env:
            - name: TOPIC_RELAY_TOKEN
              valueFrom:
                secretKeyRef: { name: topic-relay, key: admin-token }
          ports:
            - { name: admin, containerPort: 8085 }
          # The admin port answers only once the whole spool has been verified.
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 3
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: { cpu: 100m, memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: ["ALL"] }
          volumeMounts:
            - { name: config, mountPath: /etc/topic-relay, readOnly: true }
            - { name: data, mountPath: /var/lib/topic-relay }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: topic-relay }
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: ["ReadWriteOnce"]
        resources:
          requests: { storage: 5Gi }
