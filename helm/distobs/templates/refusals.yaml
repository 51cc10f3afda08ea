{{- /* Values that the schema allows one by one, but that cannot work together. */ -}}
{{- $scraper := include "distobs.scraper" . -}}
{{- if include "distobs.hasPods" . -}}
  {{- $injects := include "distobs.injects" . -}}
  {{- if and $injects (not (or .Values.distobsImage.tag .Values.distobsImage.digest)) -}}
    {{- fail "distobsImage.repository needs distobsImage.tag or distobsImage.digest." -}}
  {{- end -}}
  {{- if not (and .Values.image.repository (or .Values.image.tag .Values.image.digest)) -}}
    {{- if .Values.job.enabled -}}
      {{- fail "Set image.repository and image.tag (or image.digest) to your training image, and distobsImage to what the project's Dockerfile builds. None is published." -}}
    {{- else if not $injects -}}
      {{- fail "Set distobsImage.repository and distobsImage.tag to what the project's Dockerfile builds, or image.repository and image.tag to another image that holds distobs. None is published." -}}
    {{- end -}}
  {{- end -}}
{{- else -}}
  {{- range $part := list "serviceMonitor" "ingress" "networkPolicy" -}}
    {{- if eq (toString (get $.Values $part).enabled) "true" -}}
      {{- fail (printf "%s.enabled needs job.enabled or aggregator.enabled: this release has no Pods." $part) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if .Values.job.enabled -}}
  {{- if not .Values.job.args -}}
    {{- fail "Set job.args to what torchrun shall run, such as [train.py, --epochs, \"3\"]." -}}
  {{- end -}}
  {{- if eq (int .Values.port) (int .Values.job.masterPort) -}}
    {{- fail "port and job.masterPort must differ." -}}
  {{- end -}}
  {{- $annotated := eq (get .Values.job.podAnnotations "prometheus.io/scrape") "true" -}}
  {{- if and $scraper (or $annotated (eq (get .Values.job.podLabels "distobs/scrape") "true")) -}}
    {{- fail (printf "job.podLabels or job.podAnnotations ask for a scrape, and so does %s, which would scrape the job twice. Remove them, or set enabled to false for serviceMonitor, podMonitor and scrapeAnnotations." $scraper) -}}
  {{- end -}}
{{- else if and .Values.aggregator.enabled (eq $scraper "podMonitor") -}}
  {{- fail "An aggregator serves its whole job, so a PodMonitor over the job's Pods would scrape it twice. Use serviceMonitor." -}}
{{- end -}}
{{- if and .Values.storage.existingClaim .Values.storage.size -}}
  {{- fail "Set storage.existingClaim or storage.size, not both." -}}
{{- end -}}
{{- if and .Values.tls.caKey (not .Values.tls.existingSecret) -}}
  {{- fail "tls.caKey needs tls.existingSecret; without that, traffic is plain HTTP." -}}
{{- end -}}
{{- if and .Values.monitoring.sampleLimit (eq $scraper "scrapeAnnotations") -}}
  {{- fail "Annotations cannot carry monitoring.sampleLimit. Use a monitor, or set sample_limit in Prometheus's own configuration." -}}
{{- end -}}
{{- if and .Values.ingress.enabled (not .Values.ingress.host) -}}
  {{- fail "ingress.enabled needs ingress.host." -}}
{{- end -}}
