#!/usr/bin/env bash
# Every GPU test and every benchmark, on one card. The parts' time limits add up to 21 minutes.
# One card runs none of NCCL's collectives: the tests of those need two, and skip.
#
#   PYTHON  the interpreter (python)
#   OUT     where the results and the logs go (runs/gpu)
#   SLACK   multiplies each part's time limit (1)
#
# A part that fails or runs out of time does not stop the others. The script then ends with status 1.
set -uo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python}
out=${OUT:-runs/gpu}
slack=${SLACK:-1}
status=0

if ! [[ $slack =~ ^[1-9][0-9]*$ ]]; then
    echo "SLACK must be a whole number, 1 or more, not '$slack'." >&2
    exit 2
fi
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "$python sees no CUDA device. Set PYTHON to one with a CUDA build of torch, or run benchmarks/compare.py on the CPU." >&2
    exit 2
fi
mkdir -p "$out" && : >"$out/summary.txt" || exit 2

part() {
    local name=$1 limit=$(($2 * slack)) began=$SECONDS verdict=passed
    shift 2
    timeout --kill-after=10 "$limit" "$python" -u "$@" </dev/null 2>&1 | tee "$out/$name.log"
    case ${PIPESTATUS[0]} in
        0) ;;
        124 | 137) verdict="ran out of time (raise SLACK)" status=1 ;;
        *) verdict=failed status=1 ;;
    esac
    echo "$name: $verdict after $((SECONDS - began)) s" >>"$out/summary.txt"
}

# The most telling contenders go first, in case the budget runs out.
compare() {
    local model=$1 budget=$2
    shift 2
    part "compare-$model" $((budget + 45)) benchmarks/compare.py --device cuda --models "$model" --rounds 1 --blocks 3 \
        --budget $((budget * slack)) --timeout $((40 * slack)) --out "$out/$model" --contenders "$@"
}

everyone=(ganzero-{0,1,2,3} strategy-2 lightning-ddp two-engines-{2,3} fsdp2 two-engines-1 merged-adam zero-redundancy)
part tests 420 -m pytest -q -m gpu
compare small 100 "${everyone[@]}"
compare large 130 "${everyone[@]}"
compare stylegan 60 ganzero-2 two-engines-2 ganzero-3
part stylegan 300 benchmarks/stylegan.py --cycles 4
part checkpoint 90 benchmarks/checkpoint.py --cuda --ranks 1 --millions 50 --rounds 1

cat "$out/summary.txt"
exit $status
