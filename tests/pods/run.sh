#!/usr/bin/env bash
# Builds the images, and runs the tests that start real Pods. Arguments go to pytest.
# The images are kept in TEST_IMAGES.
set -euo pipefail
cd "$(dirname "$0")/../.."
export TEST_IMAGES=${TEST_IMAGES:-$PWD/.tools/images}

cannot() {
  echo "The tests with real Pods cannot run: $1."
  exit "$([[ -n ${CI-} ]] && echo 1 || echo 0)"
}

[[ $EUID == 0 ]] || cannot "they need root"
[[ -d /sys/fs/cgroup/memory ]] || cannot "they need cgroup v1"
for program in buildah debootstrap gcc containerd runc /usr/lib/cni/bridge iptables conntrack micromamba; do
  command -v $program >/dev/null || cannot "$program is not installed (see docs/development.md)"
done

tests/get_servers.sh --node
tests/pods/images.sh "$TEST_IMAGES"
exec pytest tests/pods "$@"
