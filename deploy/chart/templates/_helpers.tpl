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

{{/* A container's variables, from a list of them or a map. Kubernetes takes only strings as values. */}}
{{- define "paceline.env" -}}
{{- $variables := list }}
{{- range $key, $given := . }}
{{- $variable := kindIs "map" $given | ternary $given (dict "value" $given) }}
{{- if kindIs "string" $key }}{{ $_ := set $variable "name" $key }}{{ end }}
{{- if and (hasKey $variable "value") (not (kindIs "string" $variable.value)) }}
{{- $_ := set $variable "value" (kindIs "invalid" $variable.value | ternary "" (toJson $variable.value)) }}
{{- end }}
{{- $variables = append $variables $variable }}
{{- end }}
{{- toJson $variables }}
{{- end }}

{{/* The labels of several maps, the later ones winning. Kubernetes takes only strings as values. */}}
{{- define "paceline.labels" -}}
{{- $labels := dict }}
{{- range . }}
{{- range $name, $value := . }}{{ $_ := set $labels $name (toString $value) }}{{ end }}
{{- end }}
{{- toJson $labels }}
{{- end }}
