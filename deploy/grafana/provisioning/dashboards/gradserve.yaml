apiVersion: 1
providers:
  - name: gradserve
    type: file
    options:
      path: /etc/grafana/dashboards
