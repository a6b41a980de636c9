#!/usr/bin/env bash
# Installs CPythons from conda-forge into .pythons/, where tests and benchmarks look first.
# Usage: install-pythons.sh [VERSION...]
set -euo pipefail
cd "$(dirname "$0")/.."

conda=$(command -v micromamba || command -v mamba || command -v conda) ||
  { echo "this needs micromamba, mamba or conda on PATH" >&2; exit 1; }
[ $# -gt 0 ] || set -- 3.8 3.9 3.10 3.11 3.12 3.13 3.14 3.15 3.13t 3.14t

for version in "$@"; do
  [ -x ".pythons/$version/bin/python" ] && continue
  case $version in
    3.8 | 3.9 | 3.10 | 3.11 | 3.12) build=cpython ;;
    *) build=cp${version/./} ;;
  esac
  echo "installing CPython $version"
  "$conda" create -q -y -p "$PWD/.pythons/$version" -c conda-forge "python=${version%t}.*=*_$build" pip >/dev/null
done
