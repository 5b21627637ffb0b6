#!/usr/bin/env bash
# conda.sh NAME installs deploy/requirements/conda-NAME.txt from conda-forge into build-NAME/.
set -euo pipefail
cd "$(dirname "$0")/.."
list=deploy/requirements/conda-$1.txt prefix=$PWD/build-$1

if ! command -v micromamba >/dev/null; then
  echo "The packages in $list come from conda-forge: put micromamba on PATH" >&2
  exit 1
fi
echo "Installing into $prefix from conda-forge:" $(sed 's/#.*//' "$list")
rm -rf "$prefix"
micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
  --file "$list"
