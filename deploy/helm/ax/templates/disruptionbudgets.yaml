{{- range $role, $own := pick .Values "api" "worker" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "ax.name" $ }}-{{ $role }}
  labels: {{- include "ax.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ $own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "ax.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
