# A patch that divides each replica's model between two GPUs of one node. Turn it on in kustomization.yaml.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lookup
spec:
  template:
    spec:
      containers:
        - name: lookup
          env:
            - { name: LOOKUP_TENSOR_PARALLEL_SIZE, value: "2" }
          resources:
            requests: { cpu: "4", memory: 16Gi, nvidia.com/gpu: 2 }
            limits: { nvidia.com/gpu: 2 }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm } # for NCCL
      volumes:
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
