apiVersion: v1
kind: Service
metadata:
  name: {{ include "ax.name" . }}
  labels: {{- include "ax.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "ax.selector" . | nindent 4 }}
    app.kubernetes.io/component: api
  ports:
    - {name: api, port: {{ .Values.service.port }}, targetPort: http}
