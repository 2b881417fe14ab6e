{{- define "paceline.selector" -}}
app.kubernetes.io/name: paceline
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "paceline.routerSelector" -}}
app.kubernetes.io/name: paceline-router
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "paceline.unprivileged" -}}
runAsNonRoot: true
runAsUser: 10001
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}
