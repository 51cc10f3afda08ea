{{- if .Values.aggregator.enabled }}
{{- $labels := merge (include "distobs.selectorLabels" . | fromYaml) (dict "app.kubernetes.io/component" "aggregator") }}
{{- $texts := dict }}
{{- with include "distobs.publicUrl" . }}{{ $_ := set $texts "DISTOBS_PUBLIC_URL" . }}{{ end }}
apiVersion: apps/v1
kind: Deployment
{{ include "distobs.metadata" (dict "root" . "name" (include "distobs.aggregatorName" .) "labels" $labels) }}
spec:
  # Two at once would each see a part of the job.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
    spec:
      {{- include "distobs.podBasics" . | nindent 6 }}
      {{- include "distobs.placement" .Values.aggregator | indent 6 }}
      containers:
        - name: aggregator
          {{- include "distobs.containerBasics" . | nindent 10 }}
          command: [distobs, serve]
          env: {{- include "distobs.env" (dict "root" . "texts" $texts "env" list) | nindent 12 }}
          ports:
            - {name: distobs, containerPort: {{ int .Values.port }}}
          readinessProbe:
            httpGet: {path: /readyz, port: distobs, scheme: {{ include "distobs.scheme" . | upper }}}
            timeoutSeconds: 5
          # Patient, because a restart forgets the verdict.
          livenessProbe:
            httpGet: {path: /healthz, port: distobs, scheme: {{ include "distobs.scheme" . | upper }}}
            timeoutSeconds: 5
            failureThreshold: 12
          resources: {{- toYaml .Values.aggregator.resources | nindent 12 }}
          volumeMounts: {{- include "distobs.volumeMounts" . | nindent 12 }}
      volumes: {{- include "distobs.volumes" . | nindent 8 }}
{{- end }}
