# Prints the commits and tags that need not be sent again.
enter "$1"
git for-each-ref --format='%(objectname)'
