# What every device shares. Apply an overlay: ../nvidia, ../amd or ../cpu.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs:
      app.kubernetes.io/name: blockgemm
    includeSelectors: true
resources:
  - disruption-budget.yaml
  - service.yaml
  - stateful-set.yaml
