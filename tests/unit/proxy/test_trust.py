"""What containers and Java are given, so that they trust the sandbox's CA."""

import json
import os
import ssl
import subprocess
from pathlib import Path

import pytest

from sbx.base import paths
from sbx.base.errors import SbxError
from sbx.config.settings import NetworkSettings
from sbx.guest.files import java_store
from sbx.http.routes import context_for
from sbx.proxy.service import GUEST_ENVIRONMENT
from sbx.proxy.tls import CertificateAuthority

WANTED = {"SSL_CERT_FILE": "/dev/sbx-trust/bundle.pem", "JAVA_TOOL_OPTIONS": "-Djavax.net.ssl.trustStore=x"}


def patched(spec):
    program = paths.shipped("images") / "guest/usr/local/lib/sbx/trust.jq"
    command = ["jq", "--argjson", "wanted", json.dumps([WANTED]), "-f", program]
    return json.loads(subprocess.check_output(command, input=json.dumps(spec).encode()))


def test_a_container_gets_the_variables_and_a_mount_under_dev():
    spec = patched({"ociVersion": "1", "process": {"env": ["A=1"]}, "mounts": [{"destination": "/dev"}]})
    assert spec["process"]["env"] == ["A=1", *(f"{name}={value}" for name, value in WANTED.items())]
    assert spec["mounts"][-1]["destination"] == "/dev/sbx-trust"


def test_what_the_image_chose_stays_unless_it_is_the_stock_bundle():
    own = patched({"env": ["SSL_CERT_FILE=/mine.pem", "JAVA_TOOL_OPTIONS=-Xmx1g"]})["env"]
    assert own == ["SSL_CERT_FILE=/mine.pem", "JAVA_TOOL_OPTIONS=-Xmx1g -Djavax.net.ssl.trustStore=x"]
    stock = patched({"env": ["SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt"]})["env"]
    assert stock[0] == "SSL_CERT_FILE=/dev/sbx-trust/bundle.pem"


def test_openssl_finds_the_ca_under_its_hash_and_the_key_file_is_private(tmp_path):
    authority = CertificateAuthority(tmp_path / "ca.pem")
    named = subprocess.check_output(["openssl", "x509", "-noout", "-hash"], input=authority.pem, text=True)
    assert named.strip() == authority.subject_hash
    assert "PRIVATE" not in authority.pem and (tmp_path / "ca.pem").stat().st_mode & 0o077 == 0
    assert CertificateAuthority(tmp_path / "ca.pem").pem == authority.pem


def test_a_companys_ca_file_is_read_however_it_was_saved(tmp_path, folders):
    pem, path = CertificateAuthority(tmp_path / "ca.pem").pem, tmp_path / "company.pem"
    settings = NetworkSettings(ca_files=[str(path)])
    texts = [f"\ufeffOur CA \u00e9\n{pem}", pem.replace("\n", "\r\n"), pem.replace("\n", "\r")]
    for content in (*map(str.encode, texts), pem.encode("utf-16"), ssl.PEM_cert_to_DER_cert(pem)):
        path.write_bytes(content)
        assert len(context_for(settings).get_ca_certs()) == 1
    for content in (b"", b"hello"):
        path.write_bytes(content)
        with pytest.raises(SbxError, match="holds no certificate"):
            context_for(settings)


FETCH = """class Fetch { public static void main(String[] words) throws Exception {
    var factory = javax.net.ssl.SSLSocketFactory.getDefault();
    var peer = factory.createSocket("127.0.0.1", Integer.parseInt(words[0]));
    System.out.print(((javax.net.ssl.SSLSocket) peer).getSession().getPeerPrincipal());
} }"""


def test_java_trusts_the_proxy_through_the_store_with_no_password(rig, tmp_path):
    bundle = "".join(CertificateAuthority(path).pem for path in (tmp_path / "other.pem", Path(rig.ca)))
    (tmp_path / "java.jks").write_bytes(java_store(bundle))
    (tmp_path / "Fetch.java").write_text(FETCH)
    options = GUEST_ENVIRONMENT["JAVA_TOOL_OPTIONS"].replace("/etc/sbx/trust", str(tmp_path))
    command = ["java", "-XX:TieredStopAtLevel=1", tmp_path / "Fetch.java", str(rig.port("api.example.test"))]
    shown = subprocess.check_output(command, env=os.environ | {"JAVA_TOOL_OPTIONS": options}, text=True)
    assert "CN=api.example.test" in shown
