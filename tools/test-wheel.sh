#!/usr/bin/env bash
# Installs a wheel into a new environment outside the checkout, and runs python/tests there. Nothing is
# on their path, so neither Rust nor the environment is.
#
# Usage: tools/test-wheel.sh WHEEL
set -euo pipefail
wheel=$(realpath "$1") tests=$(realpath "$(dirname "$0")/../python/tests")
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
cd "$place"
python3 -m venv environment
environment/bin/pip install --quiet --disable-pip-version-check --no-compile "$wheel" pytest datasets
cp -r "$tests" tests
env -u VIRTUAL_ENV PATH=/nowhere environment/bin/python -m pytest --quiet tests
