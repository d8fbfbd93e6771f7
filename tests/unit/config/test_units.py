import pytest

from sbx.base.errors import UsageError
from sbx.base.values import parse_duration, parse_size, show_duration, show_size


@pytest.mark.parametrize("text", ["1.5G", "1.5g", "1.5 GB", "1.5GiB", " 1536M ", "1536mb"])
def test_sizes_as_people_type_them(text):
    assert parse_size(text) == 1536 << 20
    assert show_size(parse_size(text)) == "1.5G"


@pytest.mark.parametrize("text", ["90m", "1h30m", "1h 30m", "1.5 hours", "5400", "90 Min"])
def test_times_as_people_type_them(text):
    assert parse_duration(text) == 5400
    assert show_duration(5400) == "90m"


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("text", ["", "-1G", "-5s", "G", "1,5G", "4 parsecs", "1e9", "nan"])
def test_what_is_neither_is_refused(parse, text):
    with pytest.raises(UsageError):
        parse(text)
