#!/usr/bin/env bash
# Each subcommand on 1 GB of an oplog, beside the plain tool that does the least for the same job.
# Usage: benches/commands.sh [OPLOG]. It needs hyperfine and bsondump.
set -euo pipefail
oplog=$(realpath "${1:-$(dirname "$0")/../tests/data/oplog-shop.bson}")
cd "$(dirname "$0")/.."
cargo build --release --quiet
PATH=$PWD/target/release:$PATH
work=$(mktemp -d -p "$PWD/target")
trap 'rm -rf "$work"' EXIT
cd "$work"

repeat() { for _ in $(seq $(($1 / $(wc -c <"$oplog") + 1))); do cat "$oplog"; done; }
repeat 1000000000 >big.bson
repeat 100000000 >tenth.bson
oplog-spool import spool big.bson
oplog-spool import tenth tenth.bson
oplog-spool dump tenth >tenth.json
sync

race() {
  hyperfine --runs "${RUNS:-5}" --warmup 1 --prepare 'rm -rf out' --style none --export-markdown table.md "$@" 2>/dev/null
  grep '^| `' table.md | cut -d '|' -f 2,3,6 | sed 's/^/|/; s/$/|/'
}
race 'cp big.bson out && sync out' 'oplog-spool import out big.bson' 'oplog-spool import out big.bson --compress'
race 'cp big.bson out' 'oplog-spool export spool >out'
race 'cat spool/*.seg >/dev/null' 'oplog-spool verify spool' 'oplog-spool repair spool --apply'
# A tenth of the data, since bsondump is slow.
RUNS=2 race 'bsondump --quiet tenth.bson >/dev/null'
race 'oplog-spool dump tenth >/dev/null' 'oplog-spool dump tenth --summary >/dev/null' 'oplog-spool import out tenth.json'
race 'oplog-spool stat spool' 'oplog-spool dump spool --tail 10' 'oplog-spool advance spool --through-seq 1'
