# A PyTorchJob that distobs watches. The lines marked `# distobs` are all that it adds. Apply claim.yaml first.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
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
            - name: pytorch
              image: your-training-image
              command: [torchrun, train.py]
              resources:
                limits: {nvidia.com/gpu: 8}
              ports:
                - {name: pytorchjob-port, containerPort: 23456}
                - {name: distobs, containerPort: 26000}  # distobs
              env:
                - {name: USER, value: trainer}  # torch asks for a name, which user 1000 may lack
                - {name: PYTHONPATH, value: /distobs}  # distobs
                - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}  # distobs
                - {name: DISTOBS_DIR, value: /var/lib/distobs/$(POD_NAMESPACE)}  # distobs
                - {name: DISTOBS_TERMINATION_LOG, value: /dev/termination-log}  # distobs
                - name: DISTOBS_RUN_ID  # distobs
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['training.kubeflow.org/job-name']"}}  # distobs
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
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
