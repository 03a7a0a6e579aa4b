python=$TOOLS/python/bin/python
"$python" -m ruff check
"$python" -m ruff format --check
"$python" -m mypy
cargo xtask wheel --test
