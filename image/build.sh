#!/usr/bin/env bash
# Makes /distobs, for the Dockerfile. It needs nothing of the image that it later runs in but glibc.
set -euo pipefail
umask 022
project=$(realpath "$(dirname "$0")/..")
python=/distobs/python

# conda-forge's Python brings its own OpenSSL and other libraries. grpcio needs the one of C++.
micromamba create --quiet --yes --prefix $python --override-channels --channel conda-forge python=3.12 pip libstdcxx
$python/bin/python3 -m pip install --quiet --no-cache-dir --no-compile --root-user-action ignore "$project"
$python/bin/python3 -m pip uninstall --quiet --yes --root-user-action ignore pip setuptools wheel
rm -f $python/lib/python3.12/site-packages/distutils-precedence.pth

cd $python
cp -R "$project"/image/{bin,sitecustomize.py} /distobs
chmod -R a+rX /distobs && chmod a+x /distobs/bin/*
ln -s python/lib/python3.12/site-packages/distobs/_boot /distobs/boot
# Packages in the home folder of the training image's user must not win over ours.
echo "include-system-site-packages = false" >pyvenv.cfg

# Each Pod copies all of this as it starts.
rm -rf conda-meta include man share ./*-conda-* compiler_compat lib/{tcl,tk,itcl,tdbc,thread,sqlite,pkgconfig,terminfo}*
rm -rf lib/lib{tcl,tk,python,icu,sqlite,gomp,quadmath,atomic,itm,asan,tsan,lsan,ubsan,hwasan}* lib/*.{a,o}
rm -rf lib/python3.12/{config-*,ensurepip,idlelib,lib2to3,pydoc_data,sqlite3,test,tkinter,turtledemo}
rm -f lib/python3.12/lib-dynload/_{sqlite3,test,tkinter}*
find bin -mindepth 1 ! -name python ! -name python3 ! -name python3.12 ! -name py-spy -delete
find . -name __pycache__ -prune -exec rm -r {} +
# A copy has other times, which would void the usual kind of bytecode.
bin/python3 -m compileall -q --invalidation-mode unchecked-hash lib/python3.12
/distobs/bin/distobs --version
