{{/* Not empty if the release has Pods of its own. */}}
{{- define "distobs.hasPods" -}}{{ if or .Values.job.enabled .Values.aggregator.enabled }}true{{ end }}{{- end -}}

{{/* Not empty if distobs comes from an image of its own. Otherwise the training image holds it. */}}
{{- define "distobs.injects" -}}{{ if (.Values.distobsImage | default dict).repository }}true{{ end }}{{- end -}}

{{/* For incidents and dumps. Two namespaces may mount one volume. Releases without `distobsImage` keep their folders. */}}
{{- define "distobs.folder" -}}/var/lib/distobs{{ if include "distobs.injects" . }}/{{ .Release.Namespace }}{{ end }}{{- end -}}

{{- define "distobs.publicUrl" -}}
{{- with .Values.ingress }}{{ if .enabled }}http{{ if .tlsSecret }}s{{ end }}://{{ .host }}{{ end }}{{ end -}}
{{- end -}}

{{/* Takes the root and a part's values. Rules and dashboards serve all jobs, so `auto` leaves them to one release. */}}
{{- define "distobs.wantsShared" -}}
{{- $enabled := toString (last .).enabled -}}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (not (include "distobs.hasPods" (first .)))) }}true{{ end -}}
{{- end -}}

{{/* The one way in which Prometheus finds the job: podMonitor, serviceMonitor, scrapeAnnotations, or nothing. */}}
{{- define "distobs.scraper" -}}
{{- $chosen := list -}}
{{- $possible := list -}}
{{- $hasPods := include "distobs.hasPods" . -}}
{{- $works := dict
  "serviceMonitor" (and $hasPods (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/ServiceMonitor"))
  "podMonitor" (and (or .Values.job.enabled (not $hasPods)) (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor"))
  "scrapeAnnotations" true -}}
{{- range $way := list "serviceMonitor" "podMonitor" "scrapeAnnotations" -}}
  {{- $enabled := toString (get $.Values $way).enabled -}}
  {{- if eq $enabled "true" }}{{ $chosen = append $chosen $way }}{{ end -}}
  {{- if and (eq $enabled "auto") (get $works $way) }}{{ $possible = append $possible $way }}{{ end -}}
{{- end -}}
{{- if gt (len $chosen) 1 -}}
  {{- fail (printf "%s would scrape the job twice, and every sum would double. Enable one of them." (join " and " $chosen)) -}}
{{- end -}}
{{- concat $chosen $possible | first | default "" -}}
{{- end -}}

{{/* The rule files' groups, with the runbook's address filled in. They never pass through `tpl`. */}}
{{- define "distobs.ruleGroups" -}}
{{- $groups := list -}}
{{- range $file := list "recording" "alerts" -}}
  {{- $rules := $.Files.Get (printf "dashboards/rules/%s.yaml" $file) | fromYaml -}}
  {{- $groups = concat $groups (required "The chart lacks its rules: use it in the checkout, or as `helm package` made it." $rules.groups) -}}
{{- end -}}
{{- $text := dict "groups" $groups | toJson -}}
{{- with .Values.rules.docsUrl -}}
  {{- $text = replace "{{ $externalLabels.distobs_docs_url }}" (print (trimSuffix "/" .) "/") $text -}}
{{- end -}}
{{- fromJson $text | toYaml -}}
{{- end -}}

{{/* Takes root and path. */}}
{{- define "distobs.endpoint" -}}
{{- $monitoring := .root.Values.monitoring -}}
port: distobs
path: {{ .path }}
{{- if eq (toString $monitoring.level) "job" }}
params: {level: [job]}
{{- end }}
interval: {{ $monitoring.intervalSeconds | int }}s
scrapeTimeout: {{ min $monitoring.timeoutSeconds $monitoring.intervalSeconds }}s
honorLabels: {{ $monitoring.honorLabels }}
{{- if eq .root.Values.auth "token" }}
authorization:
  type: Bearer
  credentials:
    name: {{ include "distobs.secretName" .root | quote }}
    key: {{ .root.Values.token.key | quote }}
{{- end }}
{{- with .root.Values.tls }}
{{- if .existingSecret }}
scheme: https
tlsConfig:
  # Prometheus dials a Pod's address, which no certificate names.
  serverName: {{ quote .serverName }}
  ca:
    secret: {name: {{ quote .existingSecret }}, key: {{ include "distobs.trustKey" $.root | quote }}}
{{- end }}
{{- end }}
# The operator labels each target with `endpoint`, which would displace the label of the distobs_fetch_* series.
relabelings: {{- append ($monitoring.relabelings | default list) (dict "action" "labeldrop" "regex" "endpoint") | toYaml | nindent 2 }}
{{- with $monitoring.metricRelabelings }}
metricRelabelings: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}
