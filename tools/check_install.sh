#!/usr/bin/env bash
# Install jaxinit into fresh environments outside the checkout, and run the README's examples there.
# Usage: tools/check_install.sh [wheel] [sdist] [git]
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m venv builder
builder/bin/pip install -q build
builder/bin/python -m build --outdir dist "$repo" >/dev/null
awk '/^```python/ { inside = 1; next } /^```/ { inside = 0 } inside' "$repo/README.md" >example.py
grep -q jaxinit example.py

for source in ${@:-wheel sdist git}; do
  case $source in
    wheel) target=$(echo dist/*.whl) ;;
    sdist) target=$(echo dist/*.tar.gz) ;;
    git) target=git+file://$repo ;;
    *) echo "Unknown source '$source'. Choose from wheel, sdist and git." >&2; exit 2 ;;
  esac
  "$python" -m venv "env-$source"
  "env-$source/bin/pip" install -q "$target" matplotlib
  ls env-"$source"/lib/*/site-packages/jaxinit/py.typed >/dev/null
  "env-$source/bin/python" example.py
  echo "$source: the README's examples run"
done
