# A RayJob that distobs watches. The lines marked `# distobs` are all that it adds. Apply claim.yaml first.
# Ray's Pods outlive the job, so they have no termination message: the verdict is in the job's log and on the claim.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: train
spec:
  entrypoint: python3 ray_train.py
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60  # distobs
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: submitter
          image: your-training-image
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template: &pod
        metadata:
          labels:
            distobs/scrape: "true"  # distobs
        spec:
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
            - name: ray
              image: your-training-image
              resources:
                limits: {nvidia.com/gpu: 8}
              ports:  # once there is one, KubeRay's Service has only those that are listed
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: distobs, containerPort: 26000}  # distobs
              env:
                - {name: USER, value: trainer}  # torch asks for a name, which user 1000 may lack
                - {name: PYTHONPATH, value: /distobs}  # distobs
                - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}  # distobs
                - {name: DISTOBS_DIR, value: /var/lib/distobs/$(POD_NAMESPACE)}  # distobs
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
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template: *pod
