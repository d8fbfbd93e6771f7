"""A project's sbx.toml: writing one, saying what it grants, and remembering what the user trusted."""
