{{- range $role, $own := pick .Values "api" "worker" }}
{{- with $own.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "ax.name" $ }}-{{ $role }}
  labels: {{- include "ax.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "ax.name" $ }}-{{ $role }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ .cpuUtilization }}}}
    {{- range .metrics }}
    - {{ toJson . }}
    {{- end }}
  {{- if eq $role "worker" }}
  behavior:
    # A worker that goes restarts its Tasks elsewhere.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
