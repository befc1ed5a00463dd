#!/usr/bin/env bash
# benches/compare.sh REVISION [CASE_PREFIX] [ROUNDS]
# Runs benches/core.rs against REVISION and the working tree, taking turns, and prints for each
# case the median and the range of both, and the ratio of the medians.
set -euo pipefail
cd "$(dirname "$0")/.."
revision=$(git rev-parse --short "$1") prefix=${2:-} rounds=${3:-5}

other=target/compare/$revision
if [[ ! -d $other ]]; then
  mkdir -p "$other"
  git archive "$revision" | tar -x -C "$other"
  if ! grep -q '^name = "core"' "$other/Cargo.toml"; then
    printf '\n[[bench]]\nname = "core"\nharness = false\n' >>"$other/Cargo.toml"
    cargo add --quiet --dev libc --manifest-path "$other/Cargo.toml"
  fi
fi
cp -p benches/core.rs "$other/benches/"
cp -p benches/common/slow_sync.rs "$other/benches/common/"

build() {
  cargo bench --no-run --no-default-features --bench core --manifest-path "$1/Cargo.toml" \
    --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}
before=$(build "$other")
now=$(build .)

summary() { sort -g | awk '{ all[NR] = $1 } END { print all[int((NR + 1) / 2)], all[1], all[NR] }'; }
printf '| Case | %s | Range | Now | Range | Ratio |\n|---|--:|--:|--:|--:|--:|\n' "$revision"
for case in $(sed -n "s|^    (\"\($prefix[^\"]*\)\", .*|\1|p" benches/core.rs); do
  old=() new=()
  for ((round = 0; round < rounds; round++)); do
    old+=("$("$before" "$case" | cut -d' ' -f2)")
    new+=("$("$now" "$case" | cut -d' ' -f2)")
  done
  echo "$case $(printf '%s\n' "${old[@]}" | summary) $(printf '%s\n' "${new[@]}" | summary)" |
    awk '{ printf "| %s | %s | %s to %s | %s | %s to %s | %.2f |\n", $1, $2, $3, $4, $5, $6, $7, $5 / $2 }'
done
