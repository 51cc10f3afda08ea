{{- if eq (include "distobs.scraper" .) "serviceMonitor" }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "distobs.metadata" (dict "root" . "name" (include "distobs.fullname" .) "labels" .Values.monitoring.labels) }}
spec:
  {{- with .Values.monitoring.sampleLimit }}
  sampleLimit: {{ int . }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "distobs.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: aggregator
  endpoints:
    - {{ include "distobs.endpoint" (dict "root" . "path" "/metrics") | indent 6 | trim }}
{{- end }}
