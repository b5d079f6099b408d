apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ax.name" . }}
  labels: {{- include "ax.labels" . | nindent 4 }}
data:
  ax.yaml: | {{- include "ax.config" . | nindent 4 }}
