"""Sandboxes on Kubernetes: a pod and a volume for each, and `sbx serve` through the API server."""
