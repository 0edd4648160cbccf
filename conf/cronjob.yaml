# Reindex nightly on Kubernetes. The image is built from conf/Dockerfile. Give the service account
# access to the bucket, through your cloud's workload identity.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: spark
---
# The driver creates the executors' pods and their ConfigMap. When it stops, it deletes all four
# kinds of resource by label.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: spark-driver
rules:
  - apiGroups: [""]
    resources: [pods, configmaps, services, persistentvolumeclaims]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: spark-driver
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: spark-driver}
subjects:
  - {kind: ServiceAccount, name: spark}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: cbir-reindex
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2  # a retry resumes where the failed run stopped
      template:
        spec:
          serviceAccountName: spark
          restartPolicy: Never
          containers:
            - name: driver
              image: registry.example/cbir:0.1.0
              resources:
                requests: {cpu: 1, memory: 4Gi}
              env:
                - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
                - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
              # Client mode: this pod is the driver, so its exit code is the job's. These are `args`,
              # since `command` would replace the image's entrypoint.
              args:
                - /opt/spark/bin/spark-submit
                - --master=k8s://https://kubernetes.default.svc:443
                - --driver-memory=2g
                - --conf=spark.driver.host=$(POD_IP)
                - --conf=spark.kubernetes.driver.pod.name=$(POD_NAME)
                - --conf=spark.kubernetes.namespace=$(POD_NAMESPACE)
                - --conf=spark.kubernetes.container.image=registry.example/cbir:0.1.0
                - --conf=spark.kubernetes.authenticate.executor.serviceAccountName=spark
                - --conf=spark.executor.instances=10
                - --conf=spark.executor.cores=4
                - --conf=spark.executor.memoryOverhead=6g
                - /opt/cbir/jobs/index.py
                - s3://bucket/photos
                - s3://bucket/index
