# GitHub has this runner, and actionlint does not know it yet.
self-hosted-runner:
  labels: [ubuntu-26.04]
