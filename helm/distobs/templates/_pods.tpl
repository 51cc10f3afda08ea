{{/* The kubelet would expand $(NAME) and halve $$. */}}
{{- define "distobs.literal" -}}{{ replace "$" "$$" . }}{{- end -}}

{{- define "distobs.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes the values of the job or the aggregator. */}}
{{- define "distobs.placement" -}}
{{- range $key, $value := pick . "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "schedulerName" "serviceAccountName" }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes the root and an image's values. */}}
{{- define "distobs.containerOf" -}}
{{- with last . -}}
image: {{ print .repository (ternary (print ":" .tag) "" (ne .tag "")) (ternary (print "@" .digest) "" (ne .digest "")) | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
securityContext: {{- toYaml (first .).Values.securityContext | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{/* Of the image that holds distobs. */}}
{{- define "distobs.containerBasics" -}}
{{- include "distobs.containerOf" (list . (ternary .Values.distobsImage .Values.image (not (empty (include "distobs.injects" .))))) -}}
{{- end -}}

{{- define "distobs.tokenVariable" -}}
name: DISTOBS_TOKEN
valueFrom:
  secretKeyRef:
    name: {{ include "distobs.secretName" . | quote }}
    key: {{ .Values.token.key | quote }}
{{- end -}}

{{/* Takes root, texts (a map of the container's own variables), env (the user's, which win), and perhaps references. */}}
{{- define "distobs.env" -}}
{{- $values := .root.Values -}}
{{- /* The user has no home and no name, and torch's caches ask for both. */ -}}
{{- $texts := merge (dict "HOME" "/tmp" "USER" "distobs" "DISTOBS_DIR" (print (include "distobs.folder" .root) "/incidents") "DISTOBS_PORT" (int $values.port | toString) "DISTOBS_AUTH" $values.auth) (include "distobs.tlsVariables" .root | fromYaml) .texts -}}
{{- range $name, $value := $values.settings -}}
  {{- $_ := set $texts (print "DISTOBS_" (upper $name)) (ternary (toString $value) (toJson $value) (kindIs "string" $value)) -}}
{{- end -}}
{{- $variables := prepend (.references | default list) (include "distobs.tokenVariable" .root | fromYaml) -}}
{{- with $values.otlp -}}
  {{- if .endpoint -}}
    {{- $_ := merge $texts (dict "OTEL_EXPORTER_OTLP_ENDPOINT" .endpoint "OTEL_EXPORTER_OTLP_PROTOCOL" .protocol "OTEL_METRICS_EXPORTER" (ternary "otlp" "none" .metrics)) -}}
    {{- if include "distobs.injects" $.root -}}
      {{- $_ := set $texts "OTEL_RESOURCE_ATTRIBUTES" (print "k8s.namespace.name=" $.root.Release.Namespace) -}}
    {{- end -}}
    {{- if .headersSecret -}}
      {{- $variables = append $variables (dict "name" "OTEL_EXPORTER_OTLP_HEADERS" "valueFrom" (dict "secretKeyRef" (dict "name" .headersSecret "key" "headers"))) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $name, $text := $texts -}}
  {{- $variables = append $variables (dict "name" $name "value" (include "distobs.literal" $text)) -}}
{{- end -}}
{{- /* The last of a name stays: server-side apply refuses a list that has one twice. */ -}}
{{- $seen := dict -}}
{{- $unique := list -}}
{{- range concat $variables $values.env .env | reverse -}}
  {{- if not (hasKey $seen .name) }}{{ $unique = prepend $unique . }}{{ end -}}
  {{- $_ := set $seen .name true -}}
{{- end -}}
{{- toYaml $unique -}}
{{- end -}}

{{- define "distobs.volumeMounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: evidence, mountPath: /var/lib/distobs}
{{- if .Values.tls.existingSecret }}
- {{ include "distobs.tlsMount" . }}
{{- end }}
{{- end -}}

{{- define "distobs.volumes" -}}
- {name: tmp, emptyDir: {}}
- name: evidence
  {{- if or .Values.storage.existingClaim .Values.storage.size }}
  persistentVolumeClaim:
    claimName: {{ .Values.storage.existingClaim | default (include "distobs.fullname" .) | quote }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- if .Values.tls.existingSecret }}
- {{ include "distobs.tlsVolume" (dict "root" . "keys" (list "tls.crt" "tls.key" (include "distobs.trustKey" .))) | indent 2 | trim }}
{{- end }}
{{- end -}}
