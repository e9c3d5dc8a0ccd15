#!/usr/bin/env bash
# Installs the last commit outside the checkout, in each way that users do, and runs what was installed.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$checkout" clone
export GRADSERVE_CACHE=$scratch/cache

demo() {
  rm -f gradserve-demo.png
  full/bin/gradserve demo | tee demo.txt
  grep -q Egyptian_cat demo.txt
  test -s gradserve-demo.png
}

echo "== The client alone"
"${PYTHON:-python3}" -m venv client
client/bin/pip install --quiet ./clone/client
client/bin/python -c "import gradserve, importlib.util; assert not importlib.util.find_spec('tensorflow')"

echo "== From a wheel"
"${PYTHON:-python3}" -m venv full
full/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone
full/bin/pip install --quiet wheels/gradserve-*.whl
demo

echo "== From a git URL"
full/bin/pip uninstall --quiet --yes gradserve
full/bin/pip install --quiet "git+file://$checkout"
demo
