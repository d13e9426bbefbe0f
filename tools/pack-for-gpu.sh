#!/usr/bin/env bash
# Packs the tests and benchmarks into gpu-pack/, for a GPU machine that has the sources but no Rust.
#
# Usage: tools/pack-for-gpu.sh [--no-release] [CRATE...]
#   CRATE         pack only this crate's tests and examples (default: all crates)
#   --no-release  do not build the release `paceline`; pack the tests' own build of it, if any
set -euo pipefail
cd "$(dirname "$0")/.."

release=true
selection=()
for argument in "$@"; do
    case $argument in
        --no-release) release=false ;;
        -*) sed -n '2,6s/^# \?//p' "tools/$(basename "$0")" >&2; exit 2 ;;
        *) selection+=(--package "$argument") ;;
    esac
done
[ ${#selection[@]} -gt 0 ] || selection=(--workspace)

staged=$(mktemp -d)
trap 'rm -rf "$staged"' EXIT
mkdir "$staged/tests" "$staged/examples"

# Reads cargo's messages, and prints each program's place in the pack and its path.
programs() {
    python3 -c '
import json, pathlib, sys
for message in map(json.loads, sys.stdin):
    if message.get("executable"):
        crate = pathlib.Path(message["manifest_path"]).parent.name
        name, kind = message["target"]["name"], message["target"]["kind"][0]
        if message["profile"]["test"]:
            place = f"tests/{crate}.{name}"
        else:
            place = f"examples/{name}" if kind == "example" else name
        print(place, message["executable"])
'
}

stage() {
    cargo "$@" --locked --message-format=json-render-diagnostics | programs |
        while read -r place path; do strip -o "$staged/$place" "$path"; done
}

stage test --no-run "${selection[@]}"
if $release; then stage build --release --package paceline-cli; fi

for test in "$staged"/tests/*; do
    listed=$("$test" --list --ignored)
    [[ $listed == *': test'* ]] || rm "$test"
done

mkdir -p gpu-pack
# The programs have much in common, which a window as large as this finds.
tar -C "$staged" -c . | xz --lzma2=preset=1,dict=128MiB >gpu-pack/programs.tar.xz
install -m 755 tools/run-on-gpu.sh gpu-pack/run.sh
echo "gpu-pack/ holds $(du -sh gpu-pack | cut -f1); on the GPU machine, run gpu-pack/run.sh"
