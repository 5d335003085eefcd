# One model on two GPUs: docker compose -f docker-compose.yml -f deploy/compose.parallel.yml up --build
services:
  lookup:
    environment:
      LOOKUP_TENSOR_PARALLEL_SIZE: 2
    shm_size: 1gb # for NCCL
    deploy: !override
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0", "1"], capabilities: [gpu] }

  lookup-2:
    environment:
      LOOKUP_TENSOR_PARALLEL_SIZE: 2
    shm_size: 1gb
    deploy: !override
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["2", "3"], capabilities: [gpu] }
