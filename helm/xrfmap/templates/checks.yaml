{{- /* Settings that are each valid, but not together. */ -}}
{{- if and (not .Values.tls.enabled) (ne .Values.scheduler.service.type "ClusterIP") }}
{{- fail "without TLS, whoever reaches the scheduler can run code: keep scheduler.service.type ClusterIP" }}
{{- end }}
{{- if and .Values.dashboard.ingress.enabled (not (and .Values.dashboard.expose .Values.dashboard.ingress.host)) }}
{{- fail "dashboard.ingress needs dashboard.expose and dashboard.ingress.host" }}
{{- end }}
{{- if eq (int .Values.scheduler.port) (int .Values.dashboard.port) }}
{{- fail "scheduler.port and dashboard.port must differ" }}
{{- end }}
{{- $writable := not .Values.data }}
{{- range .Values.data }}
{{- $writable = or $writable (not .readOnly) }}
{{- end }}
{{- if not $writable }}
{{- fail "every volume in data is readOnly, which leaves no place for results" }}
{{- end }}
