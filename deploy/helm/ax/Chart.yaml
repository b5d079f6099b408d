apiVersion: v2
name: ax
description: A runtime for AI agents, with API servers and workers on PostgreSQL and an S3-compatible store
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
