#!/usr/bin/env bash
# Puts the servers that the tests need into .tools/, without root. A test whose server cannot be had
# is skipped by name, or fails if CI is set. With --node, also those that real Pods need.
set -u
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
mkdir -p "$tools/bin"
PATH="$tools/bin:$PATH"

has() { for program; do command -v "$program" >/dev/null || return 1; done; }

link() { # FOLDER PROGRAM...
  for program in "${@:2}"; do ln -sf "$1/$program" "$tools/bin/"; done
}

from_debian() { # PACKAGE PROGRAM...
  has apt-get && (cd "$tools" && apt-get download -qq "$1" 2>/dev/null) || return 1
  dpkg -x "$tools/$1"_*.deb "$tools/$1" && link "$tools/$1/usr/bin" "${@:2}"
  rm -f "$tools/$1"_*.deb
}

from_conda() { # NAME "PACKAGE..." PROGRAM...
  read -ra packages <<<"$2"
  has micromamba && micromamba create -q -y -p "$tools/conda-$1" --override-channels -c conda-forge "${packages[@]}" &&
    link "$tools/conda-$1/bin" "${@:3}"
}

kubernetes=(helm kubectl kube-apiserver kube-controller-manager etcd)
has prometheus promtool || from_debian prometheus prometheus promtool || from_conda prometheus prometheus prometheus promtool
has prometheus-alertmanager || from_debian prometheus-alertmanager prometheus-alertmanager amtool
has "${kubernetes[@]}" ||
  from_conda kubernetes "kubernetes-helm=4.2.0 kubernetes-server=1.34.3 kubernetes-client=1.34 etcd" "${kubernetes[@]}"
node=(kubelet kube-proxy kube-scheduler coredns)
if [[ ${1-} == --node ]]; then
  has "${node[@]}" || from_conda node "kubernetes-server=1.34.3 kubernetes-node=1.34.3 coredns" "${node[@]}"
fi

for program in prometheus promtool prometheus-alertmanager chromium "${kubernetes[@]}"; do
  has "$program" || echo "$program could not be had; the tests that need it cannot run."
done
