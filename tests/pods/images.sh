#!/usr/bin/env bash
# Builds the images that the Pods of the tests run, without a container engine or an image registry.
#
#   images.sh DIR [NAME...]   writes DIR/NAME.tar, which holds localhost/NAME:test
#
#   pause     a Pod's sandbox
#   distobs   the project's Dockerfile
#   trainer   torch and no distobs, with a user and a PYTHONPATH of its own
#   ray       that, and Ray
#   rebuilt   the project's Dockerfile, with `trainer` as its BASE
#
# Debian, made by debootstrap, stands in for each image that the Dockerfile would pull. It is kept in DIR, and so are
# torch and Ray. Packages come from where this machine's pip and micromamba get them.
# Needs root, micromamba, and: apt-get install --no-install-recommends buildah debootstrap gcc
set -euo pipefail
[ $# -ge 1 ] || { echo "usage: $0 DIR [NAME...]" >&2; exit 2; }
# Steps that mount run in a mount namespace of their own, so nothing stays mounted.
[ "$1" = --inside ] || exec unshare --mount bash "$0" --inside "$@"
dir=$(realpath -m "$2")
names=("${@:3}")
[ ${#names[@]} -gt 0 ] || names=(pause distobs trainer ray rebuilt)
project=$(realpath "$(dirname "$0")/../..")
certificates=/etc/ssl/certs/ca-certificates.crt
export BUILDAH_ISOLATION=chroot
mkdir -p "$dir"

buildah() { command buildah --root "$dir/storage" --runroot "$dir/run" --storage-driver overlay "$@"; }
from() { container=$(buildah from --pull-never "$1"); root=$(buildah mount "$container"); }
commit() { buildah commit -q --rm "$container" "localhost/$1:test" >/dev/null; }
once() { buildah inspect --type image "localhost/$1:test" >/dev/null 2>&1 || "make_$1"; }
build() { buildah build -q --pull-never -t "localhost/$1:test" "${@:2}" "$project"; }

# The pip on PATH downloads, so its Python must be the version that Debian ships.
install() {
  python3 -m pip download -q -d "$dir/wheels" "$@"
  buildah run -v "$dir/wheels:/wheels:ro" "$container" \
    python3 -m pip install -q --break-system-packages --root-user-action ignore --no-index --find-links /wheels "$@"
}

trust_as_this_machine() {
  cp $certificates "$root/etc/host-certificates.crt"
  buildah config --env PIP_CERT=/etc/host-certificates.crt --env MAMBA_SSL_VERIFY=/etc/host-certificates.crt "$container"
}

make_debian() {
  from scratch
  # shellcheck source=/dev/null
  debootstrap --variant=minbase --include=python3,python3-pip "$(. /etc/os-release; echo "$VERSION_CODENAME")" "$dir/debian" >"$dir/debootstrap.log"
  tar -c -C "$dir/debian" --one-file-system --exclude '*.deb' . | tar -x -C "$root"
  rm -rf --one-file-system "$dir/debian"
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  commit debian
}

make_micromamba() {
  once debian
  from localhost/debian:test
  cp "$(command -v micromamba)" "$root/usr/bin/"
  trust_as_this_machine
  commit micromamba
}

make_torch() {
  once debian
  from localhost/debian:test
  install torch==2.13.0 numpy
  trust_as_this_machine
  commit torch
}

make_torch_and_ray() {
  once torch
  from localhost/torch:test
  install "ray[default,train]"
  commit torch_and_ray
}

as_a_team_would() { # BASE NAME
  once "$1"
  from "localhost/$1:test"
  mkdir -p "$root/srv/lib/support" "$root/srv/app"
  cp "$project/tests/faults/toy.py" "$root/srv/lib/"
  cp "$project/tests/support/steering.py" "$root/srv/lib/support/"
  cp "$project"/tests/pods/app/*.py "$root/srv/app/"
  echo "team:x:1234:1234::/tmp:/bin/sh" >>"$root/etc/passwd"
  buildah config --user 1234:1234 --workingdir /srv/app --env PYTHONPATH=/srv/lib --env OMP_NUM_THREADS=1 "$container"
  commit "$2"
}

make_trainer() { as_a_team_would torch trainer; }
make_ray() { as_a_team_would torch_and_ray ray; }
make_rebuilt() { once trainer; build rebuilt --build-arg BASE=localhost/trainer:test; }

make_distobs() {
  once micromamba
  build distobs --build-arg BUILDER=localhost/micromamba:test --build-arg SYSTEM=localhost/debian:test
}

make_pause() {
  from scratch
  printf '#include <unistd.h>\n#include <signal.h>\nint main(void) { signal(SIGTERM, _exit); for (;;) pause(); }\n' |
    gcc -static -O2 -x c -o "$root/pause" -
  buildah config --user 65535 --entrypoint '["/pause"]' "$container"
  commit pause
}

for name in "${names[@]}"; do
  "make_$name"
  rm -f "$dir/$name.tar"
  buildah push -q "localhost/$name:test" "docker-archive:$dir/$name.tar:localhost/$name:test"
done
buildah rmi --prune >/dev/null
