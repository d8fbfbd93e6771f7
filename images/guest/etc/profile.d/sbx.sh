# /etc/profile has just reset the PATH. These are the toolchains that `sbx init` has mise install.
PATH=$HOME/.local/share/mise/shims:$PATH
# And these are the project's .venv and node_modules, which the guest agent has found.
PATH=${SBX_PROJECT_PATH:+$SBX_PROJECT_PATH:}$PATH
