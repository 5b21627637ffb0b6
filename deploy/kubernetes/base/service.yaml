# Headless, so that clients see every replica and balance calls themselves.
apiVersion: v1
kind: Service
metadata:
  name: blockgemm
spec:
  clusterIP: None
  # An upload must hear of a replica that it could not reach, or that replica would come back with
  # the old weight and nobody would know. Calls skip such replicas by themselves.
  publishNotReadyAddresses: true
  ports:
    - name: grpc
      port: 50051
      appProtocol: grpc
    - name: metrics
      port: 9750
