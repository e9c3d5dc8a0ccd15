apiVersion: v1
kind: Service
metadata:
  name: gradserve
spec:
  # Headless: a cluster IP balances connections, and a gRPC client sends everything down one.
  clusterIP: None
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
