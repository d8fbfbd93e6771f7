"""Following a recipe in a temporary guest, and keeping its disk as an image."""

from sbx import events
from sbx.config.options import Options
from sbx.control.sessions import run_in_guest
from sbx.errors import SbxError
from sbx.image import custom, store
from sbx.image.custom import ImageRecipe
from sbx.image.store import Image
from sbx.provision.guest_commands import install_packages, run_shown
from sbx.provision.reconcile import builder
from sbx.state import files
from sbx.vm import disks
from sbx.vm.calls import seal_disk
from sbx.vm.records import disks_dir

# These caches name the builder's mirrors, and a deleted file could still be read from the disk.
_FORGET_MIRRORS = """
for cache in /var/lib/apt/lists /root/.npm /root/.cache/pip /root/.cache/uv; do
    mkdir -p $cache && mount -t tmpfs -o mode=755 tmpfs $cache
done
echo 'Dir::Cache { pkgcache ""; srcpkgcache ""; };' >/etc/apt/apt.conf.d/sbx-build
"""


def build_image(name: str, recipe: ImageRecipe) -> Image:
    options = Options(workspace="none", image=recipe.base, preset=["packages"], allow=recipe.allow)
    with custom.scratch_folder() as scratch, builder(options, "build") as sandbox:
        try:
            run_in_guest(sandbox, ["sh", "-ec", _FORGET_MIRRORS], user="root", cwd="/", helper="build")
            if recipe.packages:
                install_packages(sandbox, recipe.packages, None)
            for command in recipe.run:
                run_shown(sandbox, command, user="root", cwd="/", timeout=None)
        except SbxError as error:
            raise SbxError(
                f"the build failed: {error.message}", error.hint or "see its output above"
            ) from None
        events.notice("Saving the image")
        disk = scratch / "disk.qcow2"
        files.share(disks_dir(sandbox) / seal_disk(sandbox), disk)
        disks.detach(disk)
        below, layer = store.of(sandbox), custom.layer_name(custom.file_digest(disk))
        description = recipe.description or f"{recipe.base} with {' '.join(recipe.packages) or 'commands'}"
        layers = [*below.manifest.layers, layer]
        return custom.assemble(name, below, {layer: disk}, layers, description, below.manifest.built)
