#!/usr/bin/env bash
# Runs what tools/pack-for-gpu.sh packed, goes on past failures, and ends with a summary.
#
# Usage: gpu-pack/run.sh [STEP...]    (default: tests sanitize bench)
#   tests[=FILTER]        the tests that need a GPU, or those whose names contain FILTER
#   sanitize[=FILTER]     paceline-cuda's tests on small inputs, under compute-sanitizer's memcheck
#   'example=NAME ARGS'   an example, such as the timings `libraries` and `kernel_speed`
#   'bench[=ARGS]'        bench/compare.py, such as 'bench=llama-1b:fp8 --no-peer'
#   'paceline=ARGS'       the packed binary
# TIMEOUT is the limit for each program in seconds (default: 600). The log goes to OUT/gpu.log, with
# gpu-pack/ for OUT by default.
set -uo pipefail
pack=$(cd "$(dirname "$0")" && pwd)
cd "$pack/.." || exit
log=${OUT:-$pack}/gpu.log

programs=$(mktemp -d)
trap 'rm -rf "$programs"' EXIT
# Python's tarfile needs no xz program.
tar -C "$programs" -xf "$pack/programs.tar.xz" 2>/dev/null ||
    python3 -m tarfile -e "$pack/programs.tar.xz" "$programs" || exit
export PACELINE_BINARY=$programs/paceline
summary=()
failed=0

# attempt NAME FOLDER COMMAND...
attempt() {
    local name=$1 folder=$2 began=$SECONDS verdict
    shift 2
    echo "== $name" | tee -a "$log"
    (cd "$folder" && timeout --kill-after=5 "${TIMEOUT:-600}" "$@") 2>&1 | tee -a "$log"
    case ${PIPESTATUS[0]} in
        0) verdict=passed ;;
        124 | 137) verdict='TIMED OUT' failed=1 ;;
        *) verdict=FAILED failed=1 ;;
    esac
    summary+=("$(printf '%-9s %4d s  %s' "$verdict" $((SECONDS - began)) "$name")")
}

# Like cargo, it runs each program in its crate's folder. The compile tests need no GPU.
tests() {
    local program name listed selection=(--ignored --skip nvrtc_ "$1") before=${#summary[@]}
    for program in "$programs"/tests/*; do
        name=${program##*/}
        if listed=$("$program" --list "${selection[@]}") && [[ $listed != *': test'* ]]; then continue; fi
        attempt "$name $1" "crates/${name%%.*}" "$program" --nocapture "${selection[@]}"
    done
    [ ${#summary[@]} -gt "$before" ] || { summary+=("NO TESTS          match '$1'") failed=1; }
}

sanitize() {
    attempt "memcheck $1" crates/paceline-cuda \
        env PACELINE_CHECK_MEMORY=1 PACELINE_TEST_ROWS="${PACELINE_TEST_ROWS:-small}" \
        PATH="$PATH:/usr/local/cuda/bin" \
        compute-sanitizer --tool memcheck --error-exitcode 1 --print-limit 20 --report-api-errors no \
        "$programs/tests/paceline-cuda.it" --ignored --nocapture "$1"
}

[ $# -gt 0 ] || set -- tests sanitize bench
for step in "$@"; do
    words=()
    [[ $step != *=* ]] || read -ra words <<<"${step#*=}"
    case ${step%%=*} in
        tests) tests "${words[0]:-}" ;;
        sanitize) sanitize "${words[0]:-kernels::}" ;;
        example) attempt "$step" . "$programs/examples/${words[0]:-}" "${words[@]:1}" ;;
        bench) attempt "$step" . python3 -u bench/compare.py --binary "$PACELINE_BINARY" "${words[@]}" ;;
        paceline) attempt "$step" . "$PACELINE_BINARY" "${words[@]}" ;;
        *) summary+=("UNKNOWN           $step: see the top of $0") failed=1 ;;
    esac
done
printf '%s\n' '== summary' "${summary[@]}" | tee -a "$log"
exit $failed
