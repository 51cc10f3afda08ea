#!/usr/bin/env bash
# Puts the servers that the tests need into .tools/, without root. A test whose server cannot be had
# is skipped by name, or fails if CI is set. With --node, also those that real Pods need.
set -u
tests="$(cd "$(dirname "$0")" && pwd)"
tools="$(dirname "$tests")/.tools"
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

# Only Debian's unstable release has Prometheus 3. Its list of packages is kept apart from the machine's own.
prometheus_3() (
  has apt-get || return 1
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Component: main' | grep -m1 '/debian/$') || return 1
  work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT && cd "$work" && mkdir -p lists/partial || return 1
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >sources.list
  apt=(apt-get -qq -o "Dir::Etc::sourcelist=$work/sources.list" -o Dir::Etc::sourceparts=- -o "Dir::State::lists=$work/lists"
    -o "Dir::Cache=$work" -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update && "${apt[@]}" download prometheus promtool || return 1
  for program in prometheus promtool; do
    dpkg-deb -x "$program"_*.deb files && mv "files/usr/bin/$program" "$tools/bin/${program}3" || return 1
  done
)

# One script for a browser, with the libraries as its global `grafana`. It is made anew when its sources change.
grafana_libraries() (
  sources=("$tests"/support/grafana/{package.json,package-lock.json,libraries.js})
  made_from=$(cat "${sources[@]}" | sha256sum)
  [[ -f $tools/grafana.js && $(cat "$tools/grafana.sha256" 2>/dev/null) == "$made_from" ]] && return
  rm -f "$tools/grafana.js"
  has npm || return 1
  work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT && cd "$work" && cp "${sources[@]}" . || return 1
  npm ci --ignore-scripts --legacy-peer-deps --no-audit --no-fund --loglevel=error &&
    node_modules/.bin/esbuild libraries.js --bundle --global-name=grafana --log-level=error --loader:.css=empty \
      --alias:react-router-dom-v5-compat=react-router-dom --define:process.env.NODE_ENV='"production"' \
      --outfile="$tools/grafana.js" &&
    echo "$made_from" >"$tools/grafana.sha256"
)

kubernetes=(helm kubectl kube-apiserver kube-controller-manager etcd)
has prometheus promtool || from_debian prometheus prometheus promtool || from_conda prometheus prometheus prometheus promtool
has prometheus3 promtool3 || prometheus_3
grafana_libraries || echo "Grafana's libraries could not be had (they take npm); the tests that need them cannot run."
has prometheus-alertmanager || from_debian prometheus-alertmanager prometheus-alertmanager amtool
has "${kubernetes[@]}" ||
  from_conda kubernetes "kubernetes-helm=4.2.0 kubernetes-server=1.34.3 kubernetes-client=1.34 etcd" "${kubernetes[@]}"
node=(kubelet kube-proxy kube-scheduler coredns)
if [[ ${1-} == --node ]]; then
  has "${node[@]}" || from_conda node "kubernetes-server=1.34.3 kubernetes-node=1.34.3 coredns" "${node[@]}"
fi

for program in prometheus promtool prometheus3 promtool3 prometheus-alertmanager chromium "${kubernetes[@]}"; do
  has "$program" || echo "$program could not be had; the tests that need it cannot run."
done
