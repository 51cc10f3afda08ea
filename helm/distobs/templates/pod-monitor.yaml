{{- if eq (include "distobs.scraper" .) "podMonitor" }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "distobs.metadata" (dict "root" . "name" (include "distobs.fullname" .) "labels" .Values.monitoring.labels) }}
spec:
  {{- with .Values.monitoring.sampleLimit }}
  sampleLimit: {{ int . }}
  {{- end }}
  {{- if .Values.job.enabled }}
  selector:
    matchLabels: {{- include "distobs.selectorLabels" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [job, aggregator]}
  {{- else }}
  selector:
    matchLabels: {{- .Values.podMonitor.matchLabels | default (dict "distobs/scrape" "true") | toYaml | nindent 6 }}
  namespaceSelector:
    {{- with .Values.podMonitor.namespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  {{- end }}
  podMetricsEndpoints:
    - {{ include "distobs.endpoint" (dict "root" . "path" "/node/metrics") | indent 6 | trim }}
{{- end }}
