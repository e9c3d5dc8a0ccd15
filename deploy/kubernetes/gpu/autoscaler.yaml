apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gradserve
spec:
  maxReplicas: 4
  # CPU use says little about a GPU's load. This needs a custom metrics adapter, such as prometheus-adapter.
  metrics:
    - type: Pods
      pods:
        metric: {name: gradserve_queue_depth}
        target: {type: AverageValue, averageValue: "16"}
