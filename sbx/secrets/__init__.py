"""Secret values, their placeholders and their bindings."""
