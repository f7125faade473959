{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "xrfmap.metadata" (list . "tls") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- /* Clients hold copies, so an upgrade keeps the certificates that are there. */}}
  {{- with lookup "v1" "Secret" .Release.Namespace (include "xrfmap.tlsSecret" .) }}
  {{- toYaml .data | nindent 2 }}
  {{- else }}
  {{- $name := include "xrfmap.fullname" . }}
  {{- $days := int .Values.tls.days }}
  {{- $authority := genCA (printf "%s-ca" $name) $days }}
  {{- $identity := genSignedCert $name nil (list (printf "%s-scheduler" $name)) $days $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $identity.Cert }}
  tls.key: {{ b64enc $identity.Key }}
  {{- end }}
{{- end }}
