#!/usr/bin/env bash
# Rewrites include/mrcache.h and symbols.txt from the Rust source and inline.h.
# With --check, only compares.
set -euo pipefail
cd "$(dirname "$0")"

if [[ $(cbindgen --version 2>/dev/null) != "cbindgen 0.29."* ]]; then
    echo "error: cbindgen 0.29 is needed (Debian 12: cbindgen-web; or cargo install cbindgen@0.29.4)" >&2
    exit 1
fi

fresh=$(mktemp -d)
trap 'rm -r "$fresh"' EXIT
cbindgen --quiet --config cbindgen.toml --output "$fresh/mrcache.h" src/lib.rs
# Tags have no `_t`. They end up in C++ symbols, so they are kept for good.
sed -i -E 's/^typedef struct (mrcache_[a-z]+)_t /typedef struct \1 /' "$fresh/mrcache.h"
grep -v '^ *\(/\?\*\|#\)' "$fresh/mrcache.h" | grep -o '\bmrcache_[a-z0-9_]*(' | tr -d '(' |
    LC_ALL=C sort -u >"$fresh/symbols.txt"
{ head -n -1 "$fresh/mrcache.h"; cat inline.h; tail -n 2 "$fresh/mrcache.h"; } >"$fresh/whole.h"
mv "$fresh/whole.h" "$fresh/mrcache.h"

for file in include/mrcache.h symbols.txt; do
    if [[ ${1-} != --check ]]; then
        cp "$fresh/${file##*/}" "$file"
    elif ! diff -u "$file" "$fresh/${file##*/}"; then
        echo "error: $file is out of date; run mrcache-c/generate-header.sh" >&2
        exit 1
    fi
done
