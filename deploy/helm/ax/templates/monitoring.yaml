{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "ax.name" . }}
  labels: {{- include "ax.labels" . | nindent 4 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "alerts.yaml" | replace `namespace=~".*"` (printf "namespace=%q" .Release.Namespace) | nindent 2 }}
{{- with .Values.monitoring.tokenSecret }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "ax.name" $ }}
  labels: {{- include "ax.labels" $ | nindent 4 }}
    {{- with $.Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "ax.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      scheme: {{ ternary "http" "https" $.Values.tls.insecure }}
      tlsConfig: {{ toJson $.Values.monitoring.tlsConfig }}
      authorization:
        credentials: {name: {{ quote . }}, key: token}
{{- end }}
{{- end }}
