#!/usr/bin/env bash
# Makes FOLDER an environment that has one release of torch, and no distobs. Does nothing if it has been made.
#   get_torch.sh RELEASE FOLDER
set -euo pipefail
release=$1 folder=$2
[[ -e $folder/installed ]] && exit

from_conda() { # PYTHON
  micromamba create -q -y -p "$folder" --override-channels -c conda-forge "python=$1" "pytorch=$release=cpu*" numpy cloudpickle
}

# conda-forge has small CPU builds of most releases. PyPI's are for CUDA, and take several GB each.
case $release in
  2.6) from_conda 3.10 ;;
  2.7 | 2.8 | 2.9 | 2.10 | 2.12) from_conda 3.11 ;;
  2.14) from_conda 3.13 ;;
  *)
    uv venv --quiet --clear "$folder"
    uv pip install --quiet --python "$folder" "torch==$release.*" numpy cloudpickle
    ;;
esac
touch "$folder/installed"
