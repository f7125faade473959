{{- if .Values.dashboard.expose -}}
# A Service of its own, so that publishing the scheduler never publishes the dashboard.
apiVersion: v1
kind: Service
metadata:
  {{- include "xrfmap.metadata" (list . "dashboard") | nindent 2 }}
spec:
  type: ClusterIP
  selector:
    {{- include "xrfmap.selector" (list . "scheduler") | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.dashboard.port }}
      targetPort: dashboard
{{- $ingress := .Values.dashboard.ingress }}
{{- if $ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "xrfmap.metadata" (list . "dashboard") | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with $ingress.tlsSecretName }}
  tls:
    - hosts: [{{ $ingress.host | quote }}]
      secretName: {{ . | quote }}
  {{- end }}
  rules:
    - host: {{ $ingress.host | quote }}
      http:
        paths:
          - path: {{ .Values.dashboard.prefix | default "/" }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "xrfmap.fullname" . }}-dashboard
                port:
                  name: http
{{- end }}
{{- end }}
