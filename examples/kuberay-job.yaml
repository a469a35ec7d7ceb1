# Eight learners on two nodes of four GPUs. Apply it with `kubectl apply -f kuberay-job.yaml`.
# It needs the KubeRay operator, a ReadWriteMany volume called rollforge that holds recipe.yaml, and an image with bash,
# wget and Python 3.14 in which `pip install '.[ray]' 'ray[default]'` was run in a clone of Rollforge. KubeRay submits
# the job and probes the pods through Ray's dashboard, which is in ray[default].
# If the job is run again, it resumes from the last checkpoint.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollforge
spec:
  entrypoint: rollforge train /shared/recipe.yaml --cluster auto --learners 8 --out /shared/runs/first
  shutdownAfterJobFinishes: true
  backoffLimit: 2
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_IMAGE
              env: &env
                - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
                - { name: HF_HOME, value: /shared/huggingface }
              resources:
                limits: { cpu: "8", memory: 32Gi }
              volumeMounts: &mounts
                - { name: shared, mountPath: /shared }
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: { claimName: rollforge }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits: { cpu: "32", memory: 256Gi, nvidia.com/gpu: "4" }
                volumeMounts: *mounts
            volumes: *volumes
