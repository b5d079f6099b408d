{{- with .Values.secrets }}
{{- if not .existing }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "ax.name" $ }}
  labels: {{- include "ax.labels" $ | nindent 4 }}
  annotations:
    # Without the cluster's key, no Secret in the database can be opened again.
    helm.sh/resource-policy: keep
data:
  postgres-dsn: {{ required "set secrets.postgresDsn, or secrets.existing" .postgresDsn | b64enc }}
  cluster-key: {{ required "set secrets.clusterKey to the output of `openssl rand -hex 32`, and keep it" .clusterKey | b64enc }}
  admin-token: {{ required "set secrets.adminToken to the output of `openssl rand -hex 32`" .adminToken | b64enc }}
{{- else if or .postgresDsn .clusterKey .adminToken }}
{{- fail "with secrets.existing, leave postgresDsn, clusterKey and adminToken out" }}
{{- end }}
{{- if .env }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "ax.name" $ }}-env
  labels: {{- include "ax.labels" $ | nindent 4 }}
data:
  {{- range $name, $value := .env }}
  {{ $name | quote }}: {{ toString $value | b64enc | quote }}
  {{- end }}
{{- end }}
{{- end }}
