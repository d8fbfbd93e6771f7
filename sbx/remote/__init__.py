"""Sandboxes on other machines: the API's calls over ssh or Kubernetes, and both ends of that."""
