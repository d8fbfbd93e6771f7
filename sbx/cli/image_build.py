"""Following a recipe in a throwaway guest, and keeping its disk as an image."""

from sbx.cli import creation, output
from sbx.cli.provision import install_packages, run_shown
from sbx.config.options import Options
from sbx.errors import SbxError
from sbx.image import custom, store
from sbx.image.custom import ImageRecipe
from sbx.image.store import Image


def build_image(name: str, recipe: ImageRecipe) -> Image:
    options = Options(workspace="none", image=recipe.base, preset=["packages"], allow=recipe.allow)
    with custom.scratch_folder() as workshop, creation.throwaway(options) as sandbox:
        try:
            if recipe.packages:
                install_packages(sandbox, recipe.packages, None)
            for command in recipe.run:
                run_shown(sandbox, command, user="root", cwd="/", timeout=None)
        except SbxError as error:
            raise SbxError(
                f"the build failed: {error.message}", error.hint or "see its output above"
            ) from None
        output.notice("Saving the image")
        disk = workshop / "disk.qcow2"
        creation.capture_disk(sandbox, disk)
        below, layer = store.of(sandbox), custom.layer_name(custom.file_digest(disk))
        description = recipe.description or f"{recipe.base} with {' '.join(recipe.packages) or 'commands'}"
        return custom.assemble(name, below, {layer: disk}, [*below.manifest.layers, layer], description)
