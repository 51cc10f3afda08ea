{{- if include "distobs.hasPods" . }}
{{- $annotations := dict }}
{{- if eq (include "distobs.scraper" .) "scrapeAnnotations" }}
{{- $annotations = dict "prometheus.io/scrape" "true" "prometheus.io/port" (int .Values.port | toString) "prometheus.io/path" "/metrics" "prometheus.io/scheme" (include "distobs.scheme" .) }}
{{- if eq (toString .Values.monitoring.level) "job" }}{{ $_ := set $annotations "prometheus.io/param_level" "job" }}{{ end }}
{{- end }}
apiVersion: v1
kind: Service
{{ include "distobs.metadata" (dict "root" . "name" (include "distobs.aggregatorName" .) "labels" (dict "app.kubernetes.io/component" "aggregator") "annotations" $annotations) }}
spec:
  {{- if not .Values.aggregator.enabled }}
  # A Pod that is being ended is not ready, and still waits for its last scrape.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- include "distobs.selectorLabels" . | nindent 4 }}
    {{- if .Values.aggregator.enabled }}
    app.kubernetes.io/component: aggregator
    {{- else }}
    batch.kubernetes.io/job-name: {{ include "distobs.jobName" . }}
    batch.kubernetes.io/job-completion-index: "0"
    {{- end }}
  ports:
    - {name: distobs, port: {{ int .Values.port }}, targetPort: distobs{{ if .Values.tls.existingSecret }}, appProtocol: https{{ end }}}
{{- end }}
