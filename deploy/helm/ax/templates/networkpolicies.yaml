{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $servers := dict "podSelector" (dict "matchLabels" (include "ax.selector" $ | fromYaml)) | toJson }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "ax.name" $ }}
  labels: {{- include "ax.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ax.selector" $ | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - {from: [{{ $servers }}], ports: [{port: 8495}]}
    {{- with .metricsFrom }}
    - {from: {{ toJson . }}, ports: [{port: 8494}]}
    {{- end }}
  {{- with .egress }}
  egress:
    - {to: [{{ $servers }}], ports: [{port: 8495}]}
    {{- range . }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "ax.name" $ }}-api
  labels: {{- include "ax.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ax.selector" $ | nindent 6 }}
      app.kubernetes.io/component: api
  policyTypes: [Ingress]
  ingress:
    - {from: {{ toJson .apiFrom }}, ports: [{port: 8494}]}
{{- end }}
{{- end }}
