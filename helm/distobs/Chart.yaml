apiVersion: v2
name: distobs
description: Monitors distributed PyTorch jobs, runs one under distobs, or runs an aggregator that outlives it.
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.29.0-0"
keywords: [pytorch, distributed-training, prometheus, grafana]
