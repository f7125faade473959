{{- define "xrfmap.name" -}}
{{- .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* Short enough for a suffix such as -scheduler within a Service's 63 characters. */}}
{{- define "xrfmap.fullname" -}}
{{- $name := include "xrfmap.name" . -}}
{{- $usual := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) -}}
{{- $full := .Values.fullnameOverride | default $usual | replace "." "-" -}}
{{- if regexMatch "^[0-9]" $full -}}
{{- $full = printf "x%s" $full -}}
{{- end -}}
{{- $full | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "xrfmap.releaseLabels" -}}
app.kubernetes.io/name: {{ include "xrfmap.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes (list $ component), as do xrfmap.labels and xrfmap.metadata. */}}
{{- define "xrfmap.selector" -}}
{{ include "xrfmap.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "xrfmap.labels" -}}
{{- $root := first . -}}
{{ include "xrfmap.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" | quote }}
{{- with $root.Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "xrfmap.metadata" -}}
name: {{ include "xrfmap.fullname" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "xrfmap.labels" . | nindent 2 }}
{{- end -}}

{{- define "xrfmap.image" -}}
{{- $image := .Values.image -}}
{{- $flavor := ternary "cuda12" "cpu" (eq .Values.worker.device "gpu") -}}
{{- if $image.digest -}}
{{ $image.repository }}@{{ $image.digest }}
{{- else -}}
{{ $image.repository }}:{{ $image.tag | default (printf "%s-%s" .Chart.AppVersion $flavor) }}
{{- end -}}
{{- end -}}

{{- define "xrfmap.serviceAccount" -}}
{{- $usual := ternary (include "xrfmap.fullname" .) "default" .Values.serviceAccount.create -}}
{{ .Values.serviceAccount.name | default $usual }}
{{- end -}}

{{- define "xrfmap.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "xrfmap.fullname" .)) }}
{{- end -}}

{{- define "xrfmap.scheme" -}}
{{ ternary "tls" "tcp" .Values.tls.enabled }}
{{- end -}}

{{- define "xrfmap.address" -}}
{{ include "xrfmap.scheme" . }}://{{ include "xrfmap.fullname" . }}-scheduler.{{ .Release.Namespace }}.svc:{{ .Values.scheduler.port }}
{{- end -}}
