import pytest
from hypothesis import given
from hypothesis import strategies as st

from sbx.base.errors import SbxError
from sbx.config.options import Options
from sbx.config.reader import Section, decode, parse_toml
from sbx.config.settings import Defaults, Settings, layered

TEXT = (
    '# café\nmemory = "1.5 GiB"\nmax-lifetime = "1h 30m"\n\n[network.hosts]\n"a.test:443" = "127.0.0.1:1"\n'
)


def read(data, kind=Settings):
    return parse_toml(decode(data if isinstance(data, bytes) else data.encode(), "f"), kind, "f")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_any_editor_s_file_reads_the_same(encoding, ending):
    settings = read(TEXT.replace("\n", ending).encode(encoding))
    assert (settings.memory, settings.max_lifetime) == (3 << 29, 5400)
    assert settings.network.hosts == {"a.test:443": "127.0.0.1:1"}


def test_values_are_taken_as_a_flag_would_take_them():
    found = read(
        'allow = "a.test"\npublish = [3000]\ncpus = "4"\nclone = true\nenv.N = 7\nmcp = "git"'
    ).defaults()
    assert found == Defaults(
        allow=["a.test"], publish=["3000"], cpus=4, workspace="clone", env={"N": "7"}, mcp=["git"]
    )


@pytest.mark.parametrize(
    ("text", "cause", "hint"),
    [
        ('\nmemroy = "4G"', "f:2: unknown key memroy", "did you mean memory?"),
        ("[network]\n\nca_file = []", "f:3: unknown key network.ca_file", "network.ca_files?"),
        ("cpus = 1\n[netwrok]\nx = 1", "f:2: unknown key netwrok", "network?"),
        ("[network]\ncpus = 2", "f:2: unknown key network.cpus", "at the top"),
        ("ca_files = []", "f:1: unknown key ca_files", "under [network]"),
        ('# accel\naccel = "kvn"', 'f:2: accel must be "auto", "kvm" or "tcg", not "kvn"', '"kvm"?'),
        ("\n\nmemory = 4096", "f:3: memory: '4096' is not a size", "512M"),
        ("cpus = 2\nmemory = 4G", "f:2: expected newline", 'write memory = "4G"'),
        ("cpus: 2", "f:1: expected '='", "write cpus = 2"),
        ("agent = \u201cclaude\u201d", "f:1: invalid value", "curly"),
        ("cpus\u00a0= 2", "f:1: expected '='", "U+00A0"),
        ("cpus = 1\ncpus = 2\n", "f:2: this is set a second time", "keep one"),
        ('max_lifetime = "1h"\nmax-lifetime = "2h"', "f:2: max-lifetime is set twice", "keep one"),
        ('cpus = 1\nsetup = """\nmake\n\n', "f:2: unterminated string", "a line is"),
        ('allow = [\n  "a",\n  true,\n]', "f:3: each item of allow must be text in quotes", "quotes"),
        ('publish = [\n  "80",\n  "http",\n]', "f:3: 'http' is not a port", "8080:3000"),
        ('[network.hosts]\n"a.b" = "x"\n"c.d" = []', 'f:3: network.hosts."c.d" must be text', "text"),
        ('[network]\nca_files = "a.pem"', "f:2: network.ca_files must be a list", '["a.pem"]'),
        ('setup = """\n[hooks]\n"""\n[hooks]\ntimeout = 0', "f:5: hooks.timeout must be more", "30s"),
        ('env = ["HOME"]', "f:1: env must be a table", "[env]"),
        ('packages = ["-o=x"]', "f:1: '-o=x' is not the name of a Debian package", "one name"),
        ('[terminal]\ntitle = true\ndetach-key = "x"', "f:3: 'x' is not a key", "ctrl-]"),
        ('[limits]\n\nboot-timeout = "soon"', "f:3: limits.boot-timeout: 'soon' is not a length", "90s"),
        ("[mcp]\n\nmax_calls = 0", "f:3: mcp.max_calls: expected a number >= 1", "correct"),
        ("cpus = 1\nmcp = [true]", "f:2: each item of mcp must be text", "quotes"),
        ('allow = ["a"]\n"x` - at `$.allow[7].y" = 1', "f:1: unknown key", ""),
        (b"cpus = 1\n# caf\xe9", "f:2: this is not UTF-8", "UTF-8"),
        ("x = " + "[" * 5000, "f:1: ", ""),
    ],
    ids=range(28),
)
def test_a_mistake_gives_file_line_cause_and_remedy(text, cause, hint):
    with pytest.raises(SbxError) as caught:
        read(text)
    assert caught.value.message.startswith(cause)
    assert hint in caught.value.hint


class Route(Section):
    host: str
    port: int = 443


class Routes(Section):
    route: list[Route] = []


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ('host = "b"\nport = 1.5', "f:6: route.port must be a whole"),
        ("port = 1", "f:4: route.host is missing"),
    ],
)
def test_lines_are_found_in_arrays_of_tables(last, cause):
    with pytest.raises(SbxError, match=cause):
        read(f'[[route]]\nhost = "a"\nport = 1\n[[route]]\n{last}', Routes)


@given(st.integers(0, len(TEXT)), st.integers(0, 9), st.text('[]{}"=.,#\n\\ax1', max_size=4))
def test_no_damage_escapes_without_a_line(at, cut, inserted):
    try:
        read(TEXT[:at] + inserted + TEXT[at + cut :])
    except SbxError as error:
        assert 1 <= int(error.message.split(":")[1]) <= 10


def test_later_layers_win_and_lists_add_up():
    user = Defaults(cpus=8, image="mine", hide=[".env"], preset=["open"], env={"A": "1", "B": "1"})
    project = Defaults(cpus=4, hide=["*.pem", ".env"], preset=["locked"], env={"B": "2"}, setup=["make"])
    assert layered(Options, user, project, Options(cpus=1)) == Options(
        cpus=1, image="mine", hide=[".env", "*.pem"], preset=["locked"], env={"A": "1", "B": "2"}
    )
