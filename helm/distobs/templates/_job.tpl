{{/*
Takes root, the Job's name, and perhaps publicUrl and countsAttempts. Whatever else changes the result replaces the Job,
so scrape settings stay out of it.
*/}}
{{- define "distobs.jobSpec" -}}
{{- $root := .root -}}
{{- $job := $root.Values.job -}}
{{- $texts := dict "DISTOBS_RUN_ID" .name "DISTOBS_TERMINATION_LOG" "/dev/termination-log" "DISTOBS_DUMPER_DIR" (print (include "distobs.folder" $root) "/dumps") -}}
{{- with .publicUrl }}{{ $_ := set $texts "DISTOBS_PUBLIC_URL" . }}{{ end -}}
{{- $references := list -}}
{{- if .countsAttempts -}}
  {{- $count := dict "fieldPath" "metadata.annotations['batch.kubernetes.io/job-index-failure-count']" -}}
  {{- $references = list (dict "name" "DISTOBS_ATTEMPT" "valueFrom" (dict "fieldRef" $count)) -}}
{{- end -}}
{{- $injects := include "distobs.injects" $root -}}
{{- /* Only a parent process can end the job. */ -}}
{{- $wraps := or (not $injects) (hasKey $root.Values.settings "abort_after") -}}
{{- range concat $root.Values.env $job.env }}{{ $wraps = or $wraps (eq .name "DISTOBS_ABORT_AFTER") }}{{ end -}}
{{- $env := ternary $job.env (append $job.env (dict "name" "PYTHONPATH" "value" "/distobs")) $wraps -}}
{{- if $root.Values.aggregator.enabled -}}
  {{- $_ := set $texts "DISTOBS_AGGREGATOR" (include "distobs.aggregatorUrl" $root) -}}
{{- end -}}
{{- $resources := deepCopy $job.resources -}}
{{- if $job.gpus -}}
  {{- $_ := merge $resources (dict "limits" (dict $job.gpuResource (int $job.gpus))) -}}
{{- end -}}
completionMode: Indexed
completions: {{ int $job.nodes }}
parallelism: {{ int $job.nodes }}
# Two Pods of one index would claim the same ranks.
podReplacementPolicy: Failed
{{- if .countsAttempts }}
# Only so that each Pod is told how many of its index have failed. backoffLimit remains the limit.
backoffLimitPerIndex: 1000000
{{- end }}
template:
  metadata:
    labels: {{- merge (include "distobs.selectorLabels" $root | fromYaml) (dict "app.kubernetes.io/component" "job") $job.podLabels | toYaml | nindent 6 }}
    {{- with $job.podAnnotations }}
    annotations: {{- toYaml . | nindent 6 }}
    {{- end }}
  spec:
    restartPolicy: Never
    subdomain: {{ include "distobs.nodesName" $root }}
    terminationGracePeriodSeconds: {{ int $job.terminationGracePeriodSeconds }}
    {{- include "distobs.podBasics" $root | nindent 4 }}
    {{- include "distobs.placement" $job | indent 4 }}
    {{- if $job.hostNetwork }}
    hostNetwork: true
    dnsPolicy: ClusterFirstWithHostNet
    {{- end }}
    {{- if $injects }}
    initContainers:
      - name: distobs
        {{- include "distobs.containerBasics" $root | nindent 8 }}
        command: [cp, -R, /distobs/., /volume]
        resources: {{- include "distobs.initResources" $root | nindent 10 }}
        volumeMounts: [{name: distobs, mountPath: /volume}]
      {{- if not $wraps }}
      # It gets the PYTHONPATH that the trainer would have had, from the image or from the values.
      - name: keep-pythonpath
        {{- include "distobs.containerOf" (list $root $root.Values.image) | nindent 8 }}
        command: [/distobs/bin/keep-pythonpath]
        env: {{- include "distobs.env" (dict "root" $root "texts" (omit $texts "DISTOBS_PUBLIC_URL") "env" $job.env) | nindent 10 }}
        {{- with $job.envFrom }}
        envFrom: {{- toYaml . | nindent 10 }}
        {{- end }}
        resources: {{- include "distobs.initResources" $root | nindent 10 }}
        volumeMounts: [{name: distobs, mountPath: /distobs}]
      {{- end }}
    {{- end }}
    containers:
      # No probes: the agent starts with the first rank, and a hung job must stay for its diagnosis.
      - name: trainer
        {{- include "distobs.containerOf" (list $root $root.Values.image) | nindent 8 }}
        command:
          {{- if $wraps }}
          - {{ if $injects }}/distobs/bin/{{ end }}distobs
          - run
          - --
          {{- end }}
          - torchrun
          - --nnodes={{ int $job.nodes }}
          - --nproc-per-node={{ eq (toString $job.processesPerNode) "auto" | ternary (max 1 $job.gpus) $job.processesPerNode | int }}
          - --node-rank=$(JOB_COMPLETION_INDEX)
          - --master-addr={{ .name }}-0.{{ include "distobs.nodesName" $root }}
          - --master-port={{ int $job.masterPort }}
        args:
          {{- /* torchrun halves $$ once more. */}}
          {{- range $job.args }}
          - {{ replace "$$" "$$$$" . | include "distobs.literal" | toJson }}
          {{- end }}
        {{- with $job.workingDir }}
        workingDir: {{ toJson . }}
        {{- end }}
        env: {{- include "distobs.env" (dict "root" $root "texts" $texts "references" $references "env" $env) | nindent 10 }}
        {{- with $job.envFrom }}
        envFrom: {{- toYaml . | nindent 10 }}
        {{- end }}
        ports:
          - {name: distobs, containerPort: {{ int $root.Values.port }}}
          - {name: rendezvous, containerPort: {{ int $job.masterPort }}}
        resources: {{- toYaml $resources | nindent 10 }}
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
          {{- include "distobs.volumeMounts" $root | nindent 10 }}
          {{- if $injects }}
          - {name: distobs, mountPath: /distobs}
          - {name: distobs, mountPath: /usr/local/bin/distobs, subPath: bin/distobs}
          {{- end }}
          {{- with $job.volumeMounts }}{{ toYaml . | nindent 10 }}{{ end }}
    volumes:
      - name: shm
        emptyDir: {medium: Memory, sizeLimit: {{ quote $job.shmSize }}}
      {{- include "distobs.volumes" $root | nindent 6 }}
      {{- if $injects }}
      - {name: distobs, emptyDir: {}}
      {{- end }}
      {{- with $job.volumes }}{{ toYaml . | nindent 6 }}{{ end }}
{{- end -}}

{{/* The trainer's own CPU and memory, so that the Pod's requests, limits and class of service stay what they were. */}}
{{- define "distobs.initResources" -}}
{{- $resources := dict -}}
{{- range $kind, $amounts := pick .Values.job.resources "requests" "limits" -}}
  {{- $_ := set $resources $kind (pick $amounts "cpu" "memory") -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end -}}
