# All that a user of sbx needs in a namespace. The pods themselves get no token.
#   kubectl -n NAMESPACE apply -f rbac.yaml
#   kubectl -n NAMESPACE create rolebinding sbx --role sbx --user USER
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sbx
rules:
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [list, create, patch, delete]
  - apiGroups: [agents.x-k8s.io]
    resources: [sandboxes]
    verbs: [list, create, patch, delete]
  # The leases of temporary sandboxes.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
