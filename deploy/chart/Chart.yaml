apiVersion: v2
name: paceline
description: Paceline replicas with probes, a drain, monitoring, autoscaling and a cache-aware router
version: 0.1.0
appVersion: "0.1.0"
# For the sleep before a pod stops.
kubeVersion: ">=1.30.0-0"
