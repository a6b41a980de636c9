#!/usr/bin/env bash
# Installs the profilers that Stackreel is compared with, and the real programs that all are tried on.
# Afterwards .peers/bin holds py-spy, austin, mojo2austin, tachyon, viztracer and the newer CPythons.
set -euo pipefail
cd "$(dirname "$0")/.."
peers=$PWD/.peers
pythons=$PWD/.pythons
scripts/install-pythons.sh 3.11 3.12 3.13 3.14 3.15
mkdir -p "$peers/bin"

command_for() { printf '#!/bin/sh\nexec %s "$@"\n' "$2" >"$peers/bin/$1" && chmod +x "$peers/bin/$1"; }

for version in 3.13 3.14 3.15; do
  ln -sf "$pythons/$version/bin/python" "$peers/bin/python$version"
done
for version in 3.13 3.15; do
  "$pythons/$version/bin/python" -m pip install -q --upgrade --target "$peers/site-$version" \
    django gunicorn uvicorn starlette numpy pytest hypothesis
done

[ -d "$peers/venv" ] || "$pythons/3.13/bin/python" -m venv "$peers/venv"
"$peers/venv/bin/pip" install -q py-spy austin-dist austin-python viztracer
ln -sf "$peers"/venv/bin/{py-spy,mojo2austin,viztracer} "$peers/bin/"
command_for tachyon "'$pythons/3.15/bin/python' -m profiling.sampling"

# Austin's wheel needs glibc 2.38, which older systems lack, so it gets a glibc of its own.
conda=$(command -v micromamba || command -v mamba || command -v conda)
[ -d "$peers/glibc" ] || "$conda" create -q -y -p "$peers/glibc" -c conda-forge sysroot_linux-64=2.39 >/dev/null
libraries=$peers/glibc/x86_64-conda-linux-gnu/sysroot/lib64
command_for austin "'$libraries/ld-linux-x86-64.so.2' --library-path '$libraries' '$peers/venv/bin/austin'"
