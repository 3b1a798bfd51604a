#!/usr/bin/env bash
# Has a released daemon write a fixture: make.sh BINARY OUTPUT.zip
# It needs zip, and the loopback ports 9410 to 9413 and 9610 to 9613.
set -euo pipefail
binary=$(realpath "$1") output=$(realpath "$2")
[[ ! -e $output ]] || { echo "a fixture is never changed" >&2; exit 1; }
scratch=$(mktemp -d)
trap 'jobs -pr | xargs -r kill -KILL; rm -rf "$scratch"' EXIT
cd "$scratch"

declare -A pids
serve() {
	"$binary" serve --name "$1" --dir "$1" --key-file cluster.key --transport tcp --shards 3 --zone "zone-$1" \
		--listen "127.0.0.1:961$2" --api "127.0.0.1:941$2" --log-level error "${@:3}" &
	pids[$1]=$!
}
run() { RAFT_HOST_ENDPOINTS=127.0.0.1:9411 RAFT_HOST_TIMEOUT=1m "$binary" "$@"; }
fill() {
	for i in {1..8}; do
		run put "$1/$i" "value $i"
		run put "expiring/$i" "$1" --ttl 1000000h
		run incr "count/$i" "$i"
		run put "gone/$i" "$1"
		run del "gone/$i"
	done >/dev/null
}

"$binary" keygen cluster.key
founders=a=127.0.0.1:9610,b=127.0.0.1:9611,c=127.0.0.1:9612
serve a 0 --bootstrap $founders
serve b 1 --bootstrap $founders
serve c 2 --bootstrap $founders
run balance off
serve d 3 --join 127.0.0.1:9611
run status --endpoints 127.0.0.1:9413 >/dev/null

fill before
# The first release has no watches, and no transactions across shards.
extra=()
if "$binary" --help | grep -w watch >/dev/null; then extra=(watch.jsonl); fi
await_lines() { timeout 60 bash -c "until ((\$(wc -l <watch.jsonl) >= $1)); do sleep 0.1; done"; }
if ((${#extra[@]})); then
	: >watch.jsonl
	"$binary" watch --endpoints 127.0.0.1:9411 --timeout 1m >watch.jsonl &
	pids[watch]=$!
	await_lines 1
fi
run shard split 1
run shard move 3 --to a,b,d
run shard move 2 --to b,c,d --hold
fill after
if ((${#extra[@]})); then
	run txn >/dev/null <<<'{"then": [{"op": "incr", "key": "{a}", "by": -30}, {"op": "incr", "key": "{b}", "by": 30}]}'
	await_lines $((1 + 8 * 5 + 2))
	kill -TERM "${pids[watch]}"
fi
run verify
run backup backup
run export export.jsonl

# Host c is left as a crash leaves it.
kill -KILL "${pids[c]}"
kill -TERM "${pids[a]}" "${pids[b]}" "${pids[d]}"
wait
zip -q -r -9 -X "$output" a b c d backup export.jsonl "${extra[@]}"
