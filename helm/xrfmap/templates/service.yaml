{{- $service := .Values.scheduler.service -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "xrfmap.metadata" (list . "scheduler") | nindent 2 }}
  {{- with $service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  {{- if ne $service.type "ClusterIP" }}
  externalTrafficPolicy: {{ $service.externalTrafficPolicy }}
  {{- end }}
  {{- if and (eq $service.type "LoadBalancer") $service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges:
    {{- toYaml $service.loadBalancerSourceRanges | nindent 4 }}
  {{- end }}
  selector:
    {{- include "xrfmap.selector" (list . "scheduler") | nindent 4 }}
  ports:
    - name: tcp-scheduler
      port: {{ .Values.scheduler.port }}
      targetPort: scheduler
