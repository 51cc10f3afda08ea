{{- if .Values.job.enabled }}
{{- $name := include "distobs.jobName" . }}
{{- $publicUrl := include "distobs.publicUrl" . }}
{{- $countsAttempts := or (include "distobs.injects" .) .Values.job.backoffLimit }}
{{- /* Neither is worth ending a job for, and a Job cannot change them. So one that exists keeps what it has. */}}
{{- with lookup "batch/v1" "Job" .Release.Namespace $name }}
  {{- $countsAttempts = hasKey .spec "backoffLimitPerIndex" }}
  {{- $publicUrl = "" }}
  {{- range (first .spec.template.spec.containers).env }}
    {{- if eq .name "DISTOBS_PUBLIC_URL" }}{{ $publicUrl = .value }}{{ end }}
  {{- end }}
{{- end }}
apiVersion: batch/v1
kind: Job
{{ include "distobs.metadata" (dict "root" . "name" $name "labels" .Values.job.labels) }}
spec:
  backoffLimit: {{ int .Values.job.backoffLimit }}
  {{- include "distobs.jobSpec" (dict "root" . "name" $name "publicUrl" $publicUrl "countsAttempts" $countsAttempts) | nindent 2 }}
{{- end }}
