# Where the examples keep their bundles and their runs' records, which would otherwise go with the Pods.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distobs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
