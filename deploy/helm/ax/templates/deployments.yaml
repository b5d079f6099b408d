{{- if and (eq .Values.worker.access "runtimeClass") (not .Values.worker.runtimeClassName) }}
{{- fail "worker.access: runtimeClass needs worker.runtimeClassName" }}
{{- end }}
{{- $name := include "ax.name" . }}
{{- $scheme := ternary "HTTP" "HTTPS" .Values.tls.insecure }}
{{- range $role, $own := pick .Values "api" "worker" }}
{{- $access := $own.access | default "restricted" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "ax.labels" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{- include "ax.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    metadata:
      labels: {{- include "ax.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $role }}
      annotations:
        checksum/config: {{ print (include "ax.config" $) (toJson $.Values.secrets) | sha256sum }}
        {{- with $own.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A drain takes up to 80 seconds, and an API server waits 5 before it.
      terminationGracePeriodSeconds: 100
      {{- with $own.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      {{- if eq $access "userNamespace" }}
      hostUsers: false
      {{- end }}
      securityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      affinity: {{ toJson $own.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "ax.selector" $ | nindent 14 }}
              app.kubernetes.io/component: {{ $role }}
      containers:
        - name: ax
          image: "{{ required "set image.repository to an image built from the Dockerfile" $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}"
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/ax/config/ax.yaml
            - --addr=:8494
            - --role={{ $role }}
            - --log-format={{ $.Values.logFormat }}
            {{- if $.Values.tls.insecure }}
            - --insecure
            {{- end }}
          env:
            - {name: AX_HOME, value: /var/lib/ax/home}
            {{- with ($own.storage.emptyDir | default dict).sizeLimit }}
            # The file system does not show this limit, and Kubernetes evicts a pod that passes it.
            - {name: AX_HOME_SIZE, value: {{ quote . }}}
            {{- end }}
            - {name: AX_ADVERTISE, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
          envFrom:
            {{- range concat (ternary (list (print $name "-env")) list (not (empty $.Values.secrets.env))) $.Values.secrets.envFrom }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          ports:
            - {name: http, containerPort: 8494}
            - {name: cluster, containerPort: 8495}
          # A server waits for the database with its ports closed.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 12
          {{- if eq $role "api" }}
          lifecycle:
            # Requests keep coming until the Service has dropped the pod.
            preStop: {sleep: {seconds: 5}}
          {{- end }}
          resources: {{ toJson $own.resources }}
          securityContext: {{- include "ax.securityContext" (dict "access" $access "idRange" $own.idRange) | nindent 12 }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/ax}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/ax/config, readOnly: true}
            - {name: secrets, mountPath: /etc/ax/secrets, readOnly: true}
            {{- if $.Values.tls.secretName }}
            - {name: tls, mountPath: /etc/ax/tls, readOnly: true}
            {{- end }}
      volumes:
        - {{ merge (dict "name" "home") $own.storage | toJson }}
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: secrets, secret: {secretName: {{ $.Values.secrets.existing | default $name | quote }}, defaultMode: 0440}}
        {{- with $.Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
{{- end }}
