apiVersion: v1
kind: Pod
metadata:
  {{- include "xrfmap.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "xrfmap.pod" (list . (pick .Values.scheduler "nodeSelector")) | nindent 2 }}
  {{- with .Values.scheduler.tolerations }}
  tolerations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  restartPolicy: Never
  containers:
    - name: jobs
      {{- include "xrfmap.container" . | nindent 6 }}
      args: [jobs]
      env:
        {{- include "xrfmap.env" . | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 512Mi}
        limits: {memory: 512Mi}
      volumeMounts:
        {{- include "xrfmap.mounts" . | nindent 8 }}
  volumes:
    {{- include "xrfmap.volumes" . | nindent 4 }}
