# /etc/profile has just reset the PATH. These are the toolchains that `sbx init` has mise install.
PATH=$HOME/.local/share/mise/shims:$PATH
