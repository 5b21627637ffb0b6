# Headless, so that clients see every replica and balance calls themselves.
apiVersion: v1
kind: Service
metadata:
  name: blockgemm
spec:
  clusterIP: None
  # A change then fails on a pod that is loading or draining; calls skip those by themselves. But a
  # pod with no IP is in no record, and a change sent to this name misses it unreported. So send
  # uploads and deletes to the pods' own names, such as blockgemm-0.blockgemm:50051.
  publishNotReadyAddresses: true
  ports:
    - name: grpc
      port: 50051
      appProtocol: grpc
    - name: metrics
      port: 9750
