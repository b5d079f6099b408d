apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "ax.name" . }}
  labels: {{- include "ax.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
