"""Real package clients and tools in a guest with the default policy, against stand-ins for their hosts."""

import base64
import hashlib
import json
import zipfile
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

from sbx.policy import presets
from tests.support import aws, github
from tests.support.cli import using
from tests.support.machines import holds
from tests.support.upstream import Internet, Reply

PACKAGES = "cargo golang-go yarnpkg maven ruby chromium firefox-esr awscli"
PAGE = b"<html><body><script>document.write('made ' + 'by script')</script></body></html>"
POM = """<project><modelVersion>4.0.0</modelVersion><groupId>test.shop</groupId><version>1</version>
<packaging>pom</packaging>%s</project>"""


@pytest.fixture(scope="module")
def world(module_sbx):
    sbx = module_sbx
    sbx.init_repository()
    (sbx.project / "go.mod").write_text("module shop\ngo 1.21\nrequire example.test/cart v1.0.0\n")
    sbx.git("add", "go.mod")
    sbx.git("commit", "-qm", "Use a cart")
    sbx("create", "--memory", "3G")
    sbx.sh(
        f"apt-get update -q && apt-get install -qy --no-install-recommends {PACKAGES}",
        user="root",
        timeout=3000,
    )
    with using(sbx):
        learned = {
            name: [urlsplit(f"//{each}") for each in found.targets]
            for name, found in presets.learned_hosts().items()
        }
    with Internet(sbx.top / "internet") as internet:

        def serve(host, handler):
            server = internet.serve(host, handler)
            sbx.configure(internet.config())
            sbx("config", "set", "network.max_open_requests", "700")  # tells the running sandbox
            return server

        yield SimpleNamespace(sbx=sbx, serve=serve, learned=learned)


pytestmark = pytest.mark.timeout(3600)


def files(contents):
    def handle(request):
        found = contents.get(unquote(request.path))
        return (
            Reply(404) if found is None else Reply(body=found.encode() if isinstance(found, str) else found)
        )

    return handle


def denials(sbx):
    return [json.loads(line) for line in sbx("policy", "log", "--denied", "--json").stdout.splitlines()]


@pytest.fixture
def undenied(world):
    before = len(denials(world.sbx))
    yield
    assert denials(world.sbx)[before:] == []


def test_cargo_fetches_and_cannot_publish(world):
    sbx, index, domain = world.sbx, *(each.hostname for each in world.learned["cargo"][:2])
    sbx.sh(
        "cargo new -q --lib --vcs none cart; cd cart; cargo package -q --no-verify --allow-dirty; "
        "cp target/package/*.crate .."
    )
    crate = (sbx.project / "cart-0.1.0.crate").read_bytes()
    entry = {
        "name": "cart",
        "vers": "0.1.0",
        "deps": [],
        "features": {},
        "cksum": hashlib.sha256(crate).hexdigest(),
    }
    settings = {"dl": f"https://files.{domain}/all", "api": f"https://{domain}"}
    world.serve(index, files({"/config.json": json.dumps(settings), "/ca/rt/cart": json.dumps(entry)}))
    downloads = world.serve(f"files.{domain}", files({"/all/cart/0.1.0/download": crate}))
    api = world.serve(domain, files({}))
    sbx.sh("""cargo new -q --vcs none till; cd till; echo 'cart = "0.1"' >> Cargo.toml; cargo fetch""")
    assert len(downloads.requests) == 1

    refused = sbx.attempt("cd till; cargo publish --no-verify --allow-dirty --token made-up")
    assert refused.returncode and api.requests == []
    assert f"sbx policy allow {domain} --method PUT --path /api/v1/crates/new" in refused.stderr


def test_go_downloads_a_module(world, undenied):
    module, path = "module example.test/cart\n", world.sbx.top / "cart.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("example.test/cart@v1.0.0/go.mod", module)

    def summed(name):
        line = f"{hashlib.sha256(module.encode()).hexdigest()}  {name}\n"
        return f"h1:{base64.b64encode(hashlib.sha256(line.encode()).digest()).decode()}"

    served = {"info": '{"Version": "v1.0.0"}', "mod": module, "zip": path.read_bytes()}
    server = world.serve(
        world.learned["go"][0].hostname,
        files({f"/example.test/cart/@v/v1.0.0.{k}": v for k, v in served.items()}),
    )
    (world.sbx.project / "go.sum").write_text(
        f"example.test/cart v1.0.0 {summed('example.test/cart@v1.0.0/go.mod')}\n"
        f"example.test/cart v1.0.0/go.mod {summed('go.mod')}\n"
    )
    world.sbx.sh("go mod download")
    assert any(each.path.endswith(".zip") for each in server.requests)


def test_go_cannot_have_an_outsiders_module_fetched_until_the_hint_is_followed(world):
    server = world.serve(world.learned["go"][0].hostname, files({}))
    get = "cd $(mktemp -d); go mod init till; go get outsider.test/secret"
    hint = "sbx policy allow outsider.test --method GET,HEAD"
    assert hint in world.sbx.attempt(get).stderr
    assert server.requests == []
    world.sbx(*hint.split()[1:])
    world.sbx.attempt(get)
    assert "/outsider.test/secret/@v/list" in [each.path for each in server.requests]


def test_yarn_installs_and_npm_cannot_publish(world):
    sbx, host = world.sbx, world.learned["yarn"][0].hostname
    sbx.sh("""mkdir bag; cd bag; echo '{"name": "bag", "version": "1.0.0"}' > package.json; npm pack -s""")
    version = {"name": "bag", "version": "1.0.0", "dist": {"tarball": f"https://{host}/bag/-/bag-1.0.0.tgz"}}
    listing = {"name": "bag", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    archive = (sbx.project / "bag/bag-1.0.0.tgz").read_bytes()
    server = world.serve(host, files({"/bag": json.dumps(listing), "/bag/-/bag-1.0.0.tgz": archive}))
    sbx.sh("mkdir ~/web; cd ~/web; echo {} > package.json; yarnpkg add bag")
    assert server.requests[-1].path.endswith(".tgz")

    registry = urlsplit(sbx.sh("npm config get registry"))
    refused = sbx.attempt(f"cd bag; npm publish --//{registry.netloc}{registry.path}:_authToken=made-up")
    assert refused.returncode
    assert denials(sbx)[-1]["hint"].endswith(f"--method PUT --path {registry.path}bag")


def test_maven_gets_a_parent(world, undenied):
    place, parent = world.learned["maven"][0], POM % "<artifactId>base</artifactId>"
    path = f"{place.path}/test/shop/base/1/base-1.pom"
    server = world.serve(
        place.hostname, files({path: parent, f"{path}.sha1": hashlib.sha1(parent.encode()).hexdigest()})
    )
    inherited = (
        "<parent><groupId>test.shop</groupId><artifactId>base</artifactId><version>1</version></parent>"
    )
    (world.sbx.project / "pom.xml").write_text(POM % f"<artifactId>till</artifactId>{inherited}")
    assert "BUILD SUCCESS" in world.sbx.sh("mvn -B validate")
    assert server.requests[0].path == path


def test_gem_installs(world, undenied):
    sbx, domain = world.sbx, world.learned["gem"][0].hostname
    (sbx.project / "cart.gemspec").write_text(
        'Gem::Specification.new("cart", "1.0") { |s| s.summary = "A cart"; s.authors = ["shop"] }'
    )
    dump = 'print Zlib::Deflate.deflate(Marshal.dump(Gem::Specification.load("cart.gemspec")))'
    sbx.sh(f"gem build -q cart.gemspec; ruby -rzlib -e '{dump}' > cart.rz")
    served = {
        "/": "",
        "/versions": "---\ncart 1.0 0\n",
        "/info/cart": "---\n1.0 |checksum:0\n",
        "/quick/Marshal.4.8/cart-1.0.gemspec.rz": (sbx.project / "cart.rz").read_bytes(),
        "/gems/cart-1.0.gem": (sbx.project / "cart-1.0.gem").read_bytes(),
    }
    for host in (domain, f"index.{domain}"):
        world.serve(host, files(served))
    assert "1 gem installed" in sbx.sh("cd; gem install --user-install --no-document cart")


def test_gh_lists_pull_requests_and_opens_one_only_where_it_may(world):
    sbx = world.sbx
    world.serve("api.github.com", github.api)
    sbx("secret", "set", "github", input="made-up-token-0123456789")
    sbx("secret", "grant", "github")
    assert "Add a cart" in sbx.sh("gh pr list -R acme/shop")
    create = "gh pr create -R acme/shop --head agent/x --base main --title Cart --body Text"
    assert sbx.attempt(create).returncode
    assert denials(sbx)[-1]["hint"] == "sbx policy allow api.github.com --graphql mutation:createPullRequest"
    sbx("policy", "allow", "github.com/acme/shop", "--pull-requests")
    assert sbx.sh(create).endswith("/pull/8")


@pytest.mark.parametrize(
    "command",
    [
        "chromium --headless --no-sandbox --disable-gpu --dump-dom",
        "firefox-esr --headless --screenshot /tmp/a.png",
    ],
)
def test_a_browser_trusts_the_proxy(world, command):
    server = world.serve(
        "docs.example.test", lambda _: Reply(headers={"Content-Type": "text/html"}, body=PAGE)
    )
    world.sbx("policy", "allow", "docs.example.test", "--method", "GET")
    # On a slow machine Firefox aborts its own shutdown, so the status says nothing.
    shown = world.sbx.attempt(f"{command} https://docs.example.test/page").stdout
    assert server.requests[0].path == "/page"
    assert "made by script" in shown or "--dump-dom" not in command


def test_aws_lists_and_uploads_with_no_key_in_the_guest(world):
    sbx = world.sbx
    made = "<CreationDate>2020-01-01T00:00:00Z</CreationDate>"
    buckets = f"<Buckets><Bucket><Name>till</Name>{made}</Bucket></Buckets>"
    listing = f"<ListAllMyBucketsResult>{buckets}</ListAllMyBucketsResult>".encode()
    world.serve("s3.eu-west-1.amazonaws.com", aws.checking(lambda _: Reply(body=listing)))
    bucket = world.serve("till.s3.eu-west-1.amazonaws.com", aws.checking(lambda _: Reply()))
    aws.write_profile(sbx.home)
    sbx("secret", "set", "aws", "--aws-profile", "default")
    sbx("secret", "grant", "aws")
    sbx("policy", "allow", "s3.eu-west-1.amazonaws.com", "*.s3.eu-west-1.amazonaws.com")
    assert sbx.sh("aws s3 ls").endswith("till")
    sbx.sh("head -c 3000000 /dev/urandom > big; aws s3 cp big 's3://till/a b+c'")
    assert (sbx.project / "big").read_bytes()[:1000] in aws.verified_body(bucket.requests[-1])
    sbx("snapshot", "after")
    for path in sbx.data.glob("sandboxes/*/snapshots/*/memory"):
        assert not any(holds(path, part) for part in (aws.KEY_ID, aws.SECRET, aws.TOKEN))
        assert holds(path, sbx.sh("printenv AWS_ACCESS_KEY_ID"))
