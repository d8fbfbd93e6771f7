"""The Go modules that a registry may be asked for without a rule for their host."""

from typing import ClassVar

from sbx.state.files import SandboxDocument

# No stranger runs these hosts, or can publish a page there that sends Go on to another host.
WELL_KNOWN = frozenset(
    """
    github.com gitlab.com bitbucket.org codeberg.org gopkg.in
    golang.org google.golang.org cloud.google.com firebase.google.com go.googlesource.com cel.dev gocloud.dev
    go.opencensus.io contrib.go.opencensus.io go.starlark.net gvisor.dev
    k8s.io sigs.k8s.io helm.sh istio.io knative.dev oras.land tags.cncf.io go.etcd.io go.opentelemetry.io
    go.uber.org go.mongodb.org go.temporal.io go.yaml.in go.mozilla.org connectrpc.com cuelang.org
    gorm.io entgo.io ariga.io gonum.org modernc.org gotest.tools honnef.co mvdan.cc rsc.io filippo.io
    dario.cat go4.org gomodules.xyz lukechampine.com pgregory.net golang.zx2c4.com tailscale.com
    """.split()  # noqa: SIM905
)


class CommittedModules(SandboxDocument, kw_only=True):
    """Those that the user had committed when the sandbox was made."""

    NAME: ClassVar[str] = "go-modules.json"

    modules: list[str] = []


def is_trusted(module: str, committed: tuple[str, ...]) -> bool:
    """To find the module of a package, Go asks for each prefix of its path. So these count too."""
    below = f"{module}/"
    return module.partition("/")[0] in WELL_KNOWN or any(
        below.startswith(f"{each}/") or each.startswith(below) for each in committed
    )
