# Docker starts large programs just to ask their name or version. `remember PROGRAM QUESTION` answers from a
# file, and exits. The file has the program's own time on it, so that an upgrade is noticed.
remember() {
    answer=/var/cache/sbx/${1##*/}
    if [ -s "$answer" ] && ! [ "$answer" -nt "$1" ] && ! [ "$answer" -ot "$1" ]; then
        while IFS= read -r line; do printf '%s\n' "$line"; done <"$answer"
        exit
    fi
    if [ -w /var/cache/sbx ] && "$1" "$2" >"$answer.$$"; then
        touch -r "$1" "$answer.$$" && mv "$answer.$$" "$answer" && exec cat "$answer"
    fi
    exec "$1" "$2"
}
