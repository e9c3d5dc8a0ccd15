apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gradserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gradserve}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    # Clients find a new replica when a connection reaches its age of five minutes. Wait for that before judging.
    scaleUp:
      policies:
        - {type: Percent, value: 100, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: 600
