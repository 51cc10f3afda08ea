# A JobSet that distobs watches. The lines marked `# distobs` are all that it adds. Apply claim.yaml first.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  failurePolicy: {maxRestarts: 3}
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  replicatedJobs:
    - name: node
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            metadata:
              labels:
                distobs/scrape: "true"  # distobs
            spec:
              restartPolicy: Never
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
                - name: trainer
                  image: your-training-image
                  command:
                    - torchrun
                    - --nnodes=2
                    - --nproc-per-node=gpu
                    - --node-rank=$(JOB_COMPLETION_INDEX)
                    - --master-addr=train-node-0-0.train
                    - train.py
                  resources:
                    limits: {nvidia.com/gpu: 8}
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
