apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gradserve
spec:
  # Gives job="gradserve", which the alerts and the dashboard select on, whatever the Service is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: gradserve}
  endpoints:
    - {port: metrics, interval: 15s}
