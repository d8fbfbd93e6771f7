"""The parts of `sbx top`. Only `app`, `dialogs` and `keyboard` import Textual."""
