# Needs AMD's device plugin. Naming the device makes a pod without one fail, not run on its CPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - name: blockgemm
    newTag: rocm
patches:
  - target: { kind: StatefulSet }
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --device=hip:0
      - op: add
        path: /spec/template/spec/containers/0/resources/limits/amd.com~1gpu
        value: 1
      - op: add
        path: /spec/template/spec/tolerations
        value: [{ key: amd.com/gpu, operator: Exists, effect: NoSchedule }]
