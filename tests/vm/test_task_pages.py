"""A task's web servers, opened from the host: with plain clients, a real browser, and over ssh."""

import http.client
import subprocess
import time
from urllib.parse import urlsplit

import pytest

from tests.support.browser import chromium
from tests.support.cli import Sbx, wait_for
from tests.support.machines import BASE_IMAGE
from tests.support.remote import serving, without_linux

pytestmark = pytest.mark.slow

NAME = "shop-login"
QUIETLY = "</dev/null >/dev/null 2>&1"
BY_A_SCRIPT = {"Sec-Fetch-Site": "same-origin", "Sec-Fetch-Mode": "cors"}


def new_task(sbx):
    sbx.init_repository()
    sbx("task", "new", "login", "--agent", "shell", "--memory", "1G", "--cpus", "1")
    sbx.sh("mkdir ~/www; echo hello > ~/www/index.html", NAME)
    return sbx.sh("echo $SBX_PAGE_URL", NAME)


def task(sbx):
    return sbx.json("task", "ls")[0]


def pages(sbx):
    return {each["port"]: each["url"] for each in task(sbx)["pages"]}


def get(url, headers=None):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection("127.0.0.1", parts.port, timeout=600)
    try:
        connection.request("GET", "/", headers={"Host": parts.netloc} | (headers or {}))
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None
    finally:
        connection.close()


def check_waking(sbx, url):
    sbx("suspend", NAME)
    assert get(url, BY_A_SCRIPT)[0] == 503
    assert url in pages(sbx).values()
    assert task(sbx)["machine"] == "suspended"
    assert get(url) == (200, "hello\n")
    sbx("stop", NAME)
    assert (get(url) or [503])[0] == 503
    wait_for(lambda: not pages(sbx))
    assert task(sbx)["machine"] == "stopped"


def test_servers_are_found_and_served_and_a_page_wakes_its_task(sbx):
    pattern = new_task(sbx)
    url = pattern.replace("PORT", "3000")
    assert url.startswith("http://3000.login.localhost:")
    assert "nothing listens on port 3000" in get(url)[1]
    sbx.sh(
        f"""{BASE_IMAGE}
        busybox httpd -p 127.0.0.1:3000 -h ~/www {QUIETLY}
        busybox httpd -p [::1]:3001 -h ~/www {QUIETLY}
        docker run -d -p 8080:80 -p 15432:5432 -v ~/www:/www base httpd -f -p 80 -h /www""",
        NAME,
    )
    wait_for(lambda: list(pages(sbx)) == [3000, 3001, 8080])
    assert {get(each) for each in pages(sbx).values()} == {(200, "hello\n")}
    for command in (("task", "ls"), ("port", "ls", NAME), ("inspect", NAME)):
        assert url in sbx(*command).stdout
    check_waking(sbx, url)
    wait_for(lambda: get(url) is None)

    assert sbx.sh("echo $SBX_PAGE_URL", NAME) == pattern
    sbx("suspend", NAME)
    sbx("task", "rm", "--force", "login")
    assert get(url) is None


def test_vite_reloads_in_a_browser_and_a_forgotten_tab_lets_the_task_sleep(sbx):
    url = new_task(sbx).replace("PORT", "5173")
    # On the host, since npm takes many minutes under emulation.
    subprocess.run(["npm", "install", "--prefer-offline", "--prefix", sbx.top / "vite", "vite@8"], check=True)
    packed = subprocess.check_output(["tar", "-cC", sbx.top / "vite", "."])
    sbx("exec", "-n", NAME, "--", "sh", "-c", "tar -xC ~/www", input=packed, text=False)
    sbx.sh(
        f"""cd ~/www
        echo '<body><script type="module" src="/main.js"></script></body>' > index.html
        echo 'document.body.append("first"); import.meta.hot.accept()' > main.js
        setsid node_modules/.bin/vite {QUIETLY} &""",
        NAME,
    )
    wait_for(lambda: pages(sbx) == {5173: url}, 300)
    with chromium(sbx.top / "browser") as tab:
        tab.open(url)
        wait_for(lambda: tab.text == "first", 300)
        sbx.sh("sed -i s/first/second/ ~/www/main.js", NAME)
        wait_for(lambda: tab.text == "firstsecond", 300)  # so the page was not loaded again

        assert tab.value("document.cookie = 'wide=1; domain=localhost'; document.cookie") == ""
        tab.value("""{
            const beating = new WebSocket(`ws://${location.host}`, "vite-hmr");
            setInterval(() => fetch("/", {headers: {Accept: "text/event-stream"}}), 1000);
            setInterval(() => beating.send('{"type":"ping"}'), 1000);
        }""")
        sbx.configure('[limits]\ntask_idle_suspend = "20s"')
        sbx("start", NAME)
        wait_for(lambda: task(sbx)["machine"] == "suspended", 600, every=5)
        sbx.configure("")
        time.sleep(10)  # Vite's client retries each second
        tab.value("location.reload()")
        wait_for(lambda: "is suspended" in tab.text)
        assert task(sbx)["machine"] == "suspended"

        tab.call("Page.reload")
        wait_for(lambda: tab.text == "second", 300)


def test_the_link_serves_and_wakes_a_task_on_another_machine(sbx):
    box, client = sbx, Sbx()
    try:
        with serving(box, client):
            without_linux(client)
            url = new_task(client).replace("PORT", "3000")
            client.sh(f"busybox httpd -p 127.0.0.1:3000 -h ~/www {QUIETLY}", NAME)
            wait_for(lambda: pages(client) == {3000: url})
            assert get(url) == (200, "hello\n")
            check_waking(client, url)
            client("task", "rm", "--force", "login")
            wait_for(lambda: get(url) is None)
    finally:
        client.destroy()
