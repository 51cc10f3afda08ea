# A TrainJob that distobs watches. The lines marked `# distobs` are all that it adds. Apply claim.yaml first.
# They are all in the runtime, so they hold for every job that uses it, also for one that the Kubeflow SDK submits.
# A job's own `trainer.image` does not reach keep-pythonpath, which goes on reading the runtime's image.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-distobs
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              template:
                metadata:
                  labels:
                    distobs/scrape: "true"  # distobs
                spec:
                  terminationGracePeriodSeconds: 75  # distobs
                  securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
                  initContainers:  # distobs
                    - name: distobs  # distobs
                      image: your-registry/distobs:0.2  # distobs
                      command: [cp, -R, /distobs/., /volume]  # distobs
                      volumeMounts: [{name: distobs, mountPath: /volume}]  # distobs
                      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}  # distobs
                    - name: keep-pythonpath  # distobs
                      image: your-training-image  # distobs
                      command: [/distobs/bin/keep-pythonpath]  # distobs
                      volumeMounts: [{name: distobs, mountPath: /distobs}]  # distobs
                      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}  # distobs
                  containers:
                    - name: node
                      image: your-training-image
                      ports:
                        - {name: distobs, containerPort: 26000}  # distobs
                      env:
                        - {name: USER, value: trainer}  # torch asks for a name, which user 1000 may lack
                        - {name: PYTHONPATH, value: /distobs}  # distobs
                        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}  # distobs
                        - {name: DISTOBS_DIR, value: /var/lib/distobs/$(POD_NAMESPACE)}  # distobs
                        - {name: DISTOBS_TERMINATION_LOG, value: /dev/termination-log}  # distobs
                        - name: DISTOBS_RUN_ID  # distobs
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}}  # distobs
                        - name: DISTOBS_ATTEMPT  # distobs
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/restart-attempt']"}}  # distobs
                      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                        - {name: distobs, mountPath: /distobs}  # distobs
                        - {name: distobs, mountPath: /usr/local/bin/distobs, subPath: bin/distobs}  # distobs
                        - {name: evidence, mountPath: /var/lib/distobs}  # distobs
                  volumes:
                    - {name: shm, emptyDir: {medium: Memory}}
                    - {name: distobs, emptyDir: {}}  # distobs
                    - {name: evidence, persistentVolumeClaim: {claimName: distobs}}  # distobs
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {kind: TrainingRuntime, name: torch-distobs}
  trainer:
    numNodes: 2
    command: [torchrun, train.py]
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
