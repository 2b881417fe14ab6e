{{- if .Values.router.enabled }}
{{- $name := printf "%s-router" .Release.Name }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "paceline.routerSelector" . | nindent 4 }}
spec:
  # Each router has its own picture of the replicas' prefixes.
  replicas: 1
  selector:
    matchLabels: {{- include "paceline.routerSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "paceline.routerSelector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: router
          image: {{ .Values.router.image | quote }}
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --service-discovery
            - --service-discovery-namespace={{ .Release.Namespace }}
            - --service-discovery-port=8000
            - --selector
            - app.kubernetes.io/name=paceline
            - app.kubernetes.io/instance={{ .Release.Name }}
            {{- range .Values.router.args }}
            - {{ . | quote }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          resources: {{ toJson .Values.router.resources }}
          securityContext: {{- include "paceline.unprivileged" . | nindent 12 }}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 30
          lifecycle:
            preStop:
              sleep: {seconds: 10}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "paceline.routerSelector" . | nindent 4 }}
spec:
  selector: {{- include "paceline.routerSelector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
{{- end }}
