import pytest

from sbx.guest import machine


@pytest.mark.parametrize(("cached", "mapped", "asked"), [(1000, 40, 864), (1000, 900, None), (100, 0, None)])
def test_only_the_cache_that_no_program_has_mapped_is_given_back(
    tmp_path, monkeypatch, cached, mapped, asked
):
    sizes = {"Active(file)": cached - 30, "Inactive(file)": 20, "SReclaimable": 10, "Mapped": mapped}
    (tmp_path / "sys/vm").mkdir(parents=True)
    (tmp_path / "meminfo").write_text("".join(f"{key}:  {size << 10} kB\n" for key, size in sizes.items()))
    for name in ("PROC", "GROUPS"):
        monkeypatch.setattr(machine, name, tmp_path)
    machine.give_back()
    request = tmp_path / "memory.reclaim"
    assert (int(request.read_text()) >> 20 if request.exists() else None) == asked
