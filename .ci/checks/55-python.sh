python=$TOOLS/python/bin/python
"$python" -m ruff check
"$python" -m ruff format --check
"$python" -m mypy
cargo xtask wheel --test

# A cache on a verbs domain, on Soft-RoCE.
unpacked=$PWD/target/scratch/wheel
rm -rf "$unpacked"
"$python" -m zipfile -e "${CARGO_TARGET_DIR:-target}"/wheel/dist/*.whl "$unpacked"
cargo xtask guest -- env PYTHONPATH="$unpacked" "$python" mrcache-python/tests/verbs_checks.py
