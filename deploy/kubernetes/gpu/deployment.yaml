apiVersion: apps/v1
kind: Deployment
metadata:
  name: gradserve
spec:
  # A surge would wait for ever in a cluster with no GPU to spare.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: gradserve
          resources:
            limits: {nvidia.com/gpu: 1, memory: 8Gi}
