"""The part of the initramfs that comes from this version of sbx: its guest code and boot files."""

from sbx.image import cpio
from sbx.state import paths


def guest_archive() -> bytes:
    package = paths.PACKAGE
    recipe = paths.shipped("images")
    files = {"init": (recipe / "init").read_bytes(), "sbx/lib/sbx/__init__.py": b""}
    for source in (*package.glob("guest/**/*.py"), *package.glob("channel/*.py"), *package.glob("tree/*.py")):
        files[f"sbx/lib/sbx/{source.relative_to(package)}"] = source.read_bytes()
    for source in (recipe / "guest").rglob("*"):
        if source.is_file() and "__pycache__" not in source.parts:
            files[f"overlay/{source.relative_to(recipe / 'guest')}"] = source.read_bytes()
    return cpio.archive(files)
