# Two replicas that are replaced in turn. Build the image from the Dockerfile beside this file, and create the key:
#   kubectl create secret generic plimsoll --from-file=api-key=FILE
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plimsoll
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: plimsoll}
  template:
    metadata:
      labels: {app: plimsoll}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      # The sleep below, --shutdown-timeout, and 5 s to exit.
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: plimsoll
          image: plimsoll:0.1.0
          args:
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --metrics-port=9090
            - --log-format=json
            - --shutdown-timeout=25
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: plimsoll, key: api-key}
          ports:
            - {name: api, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          # The plan follows the container's limit on memory.
          resources:
            limits: {cpu: "4", memory: 2Gi}
          lifecycle:
            # Requests keep coming for some seconds after a pod is told to stop, until every proxy has dropped its
            # endpoint. SIGTERM closes the port, so it must come after that.
            preStop:
              exec: {command: [sleep, "10"]}
          # Both ports open when the model has loaded. This allows 30 minutes for that, with the download.
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        # Each new pod downloads the model. A persistent volume saves that.
        - name: models
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: plimsoll
spec:
  selector: {app: plimsoll}
  # The port for metrics has no key, so the Service leaves it out.
  ports:
    - {name: api, port: 8000, targetPort: api}
