#!/usr/bin/env bash
# Runs Python for Windows under Wine, with these arguments. The first call builds it, and needs micromamba.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=${WINE_HOME:-$root/.venv-windows}
export WINEPREFIX=$home/wine WINEDEBUG=-all KMP_AFFINITY=disabled PYTHONPATH="Z:$root"
export WINEDLLOVERRIDES=winedbg.exe=d  # or a crash would wait in the debugger for ever

if [ ! -e "$home/ready" ]; then
    micromamba create -y -q -p "$home/win" --platform win-64 -c conda-forge python=3.11
    install() {
        python3 -m pip install -q --platform win_amd64 --python-version 3.11 --only-binary :all: \
            --target "$home/win/Lib/site-packages" "$@"
    }
    install --no-deps torch==2.13.0  # pip would judge its dependencies by this system
    install filelock fsspec jinja2 networkx sympy typing_extensions 'numpy<2' \
        click colorama graphviz psutil pygraphviz pytest rich tomli-w
    winecfg -v win10
    touch "$home/ready"
fi

# Python cannot start on Wine's stand-in for a terminal.
timeout 1500 wine "$home/win/python.exe" "$@" </dev/null 2>&1 | cat
