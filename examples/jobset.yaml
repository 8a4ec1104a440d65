# Two pods of eight GPUs, all recreated when one fails. docs/kubernetes.md explains the variables.
#
#   kubectl create secret generic trainkeep --from-literal=token="$TRAINKEEP_TOKEN"
#   kubectl apply -f jobset.yaml
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: llama-7b
spec:
  failurePolicy:
    maxRestarts: 20
  replicatedJobs:
    - name: node
      template:
        spec:
          parallelism: 2
          completions: 2
          completionMode: Indexed
          backoffLimit: 0
          template:
            spec:
              restartPolicy: Never
              # Time for a last save, and for the wrapper to register it.
              terminationGracePeriodSeconds: 120
              containers:
                - name: trainer
                  image: your-trainer:latest # With trainkeep-client installed.
                  command: [trainkeep, run, --checkpoint-dir=/checkpoints/llama-7b, --watch, --]
                  args:
                    - torchrun
                    - --nnodes=2
                    - --nproc-per-node=8
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --master-addr=llama-7b-node-0-0.llama-7b
                    - --master-port=29500
                    - train.py
                  env:
                    - name: TRAINKEEP_RUN
                      value: llama-7b
                    - name: TRAINKEEP_URL
                      value: http://trainkeep:8000
                    - name: TRAINKEEP_TOKEN
                      valueFrom:
                        secretKeyRef: { name: trainkeep, key: token }
                    - name: NODE_NAME
                      valueFrom:
                        fieldRef: { fieldPath: spec.nodeName }
                    - name: TRAINKEEP_JOB_ID
                      valueFrom:
                        fieldRef: { fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-uid']" }
                  resources:
                    limits: { nvidia.com/gpu: 8 }
                  volumeMounts:
                    - { name: checkpoints, mountPath: /checkpoints }
              volumes:
                - name: checkpoints
                  persistentVolumeClaim: { claimName: checkpoints } # ReadWriteMany.
