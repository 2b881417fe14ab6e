{{- if .Values.autoscaling.enabled }}
{{- if lt (int .Values.autoscaling.minReplicas) 1 }}
{{- fail "autoscaling.minReplicas must be at least 1, since only a replica can report a queue" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .Release.Name }}
spec:
  scaleTargetRef: {name: {{ .Release.Name }}}
  minReplicaCount: {{ .Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A replica takes a while to start, and the queue that called for it is still there meanwhile.
        scaleUp:
          policies: [{type: Pods, value: 2, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: 600
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ .Values.autoscaling.prometheus | quote }}
        query: sum(avg_over_time(paceline_requests_waiting{namespace="{{ .Release.Namespace }}",job="{{ .Release.Name }}"}[30s]))
        threshold: {{ .Values.autoscaling.waitingPerReplica | quote }}
    - type: prometheus
      metadata:
        serverAddress: {{ .Values.autoscaling.prometheus | quote }}
        query: sum(avg_over_time(paceline_requests_running{namespace="{{ .Release.Namespace }}",job="{{ .Release.Name }}"}[1m]))
        threshold: {{ .Values.autoscaling.runningPerReplica | quote }}
{{- end }}
