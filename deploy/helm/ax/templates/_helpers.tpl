{{- define "ax.name" -}}
{{ ternary .Release.Name (printf "%s-ax" .Release.Name) (contains "ax" .Release.Name) | trunc 55 | trimSuffix "-" }}
{{- end }}

{{- define "ax.selector" -}}
app.kubernetes.io/name: ax
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ax.labels" -}}
{{ include "ax.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "ax.url" -}}
{{ if .Values.tls.secretName }}https{{ else }}http{{ end }}://{{ include "ax.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end }}

{{/* The ax.yaml of every server. */}}
{{- define "ax.config" -}}
{{- $_ := required "set s3.bucket to a bucket that exists" .Values.s3.bucket }}
{{- if eq (not .Values.tls.secretName) (not .Values.tls.insecure) }}
  {{- fail "set either tls.secretName, or tls.insecure behind a proxy that ends TLS" }}
{{- end }}
{{- $server := dict "url" (include "ax.url" .) }}
{{- if .Values.tls.secretName }}
  {{- $_ = set $server "tls" (dict "cert_file" "/etc/ax/tls/tls.crt" "key_file" "/etc/ax/tls/tls.key") }}
{{- end }}
{{- $capacity := dict }}
{{- range $name, $limit := pick (.Values.worker.resources.limits | default dict) "cpu" "memory" }}
  {{- $_ = set $capacity $name (toString $limit) }}
{{- end }}
{{- $config := dict
  "server" $server
  "eventlog" (dict "postgres" (dict "dsn_file" "/etc/ax/secrets/postgres-dsn"))
  "snapshots" (dict "s3" (deepCopy .Values.s3))
  "cluster" (dict "key_file" "/etc/ax/secrets/cluster-key" "capacity" $capacity)
  "auth" dict }}
{{- $config = mergeOverwrite $config (deepCopy .Values.config) }}
{{- if or $config.server.address $config.cluster.address $config.cluster.role }}
  {{- fail "the chart sets the servers' addresses and roles; take them out of config" }}
{{- end }}
{{- $token := dict "name" "admin" "file" "/etc/ax/secrets/admin-token" }}
{{- $role := dict "role" "admin" "atespaces" (list "*") "subjects" (list "token:admin") }}
{{- $_ = set $config.auth "tokens" (prepend ($config.auth.tokens | default list) $token) }}
{{- $_ = set $config.auth "roles" (prepend ($config.auth.roles | default list) $role) }}
{{- toYaml $config }}
{{- end }}

{{/* An API server meets the restricted Pod Security Standard. A worker gives up as little of that as it can. */}}
{{- define "ax.securityContext" -}}
readOnlyRootFilesystem: true
{{- if .idRange }}
# The server gets neither. Only newuidmap and newgidmap do, which map the image's /etc/subuid into sandboxes.
capabilities: {drop: [ALL], add: [SETUID, SETGID]}
{{- else }}
capabilities: {drop: [ALL]}
{{- end }}
{{- if eq .access "privileged" }}
privileged: true
{{- else }}
allowPrivilegeEscalation: {{ not (not .idRange) }}
{{- end }}
{{- if eq .access "restricted" }}
seccompProfile: {type: RuntimeDefault}
{{- else }}
# The runtimes' default profiles forbid new namespaces and mounts. Each sandbox has a filter of its own.
seccompProfile: {type: Unconfined}
appArmorProfile: {type: Unconfined}
{{- end }}
{{- if eq .access "userNamespace" }}
procMount: Unmasked
{{- end }}
{{- end }}
