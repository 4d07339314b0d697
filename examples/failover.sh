#!/usr/bin/env bash
# Three hosts with two adapters each run UCX's io_demo, which checks every byte that it reads and writes.
# One rail is cut, and later healed. It needs ibvrs and io_demo in PATH, and no privilege.
set -euo pipefail
export IBVRS_FABRIC=failover-$$
# Each connection keeps to the adapter that has its address, and gives up on it within a second.
export UCX_TLS=rc UCX_SOCKADDR_TLS_PRIORITY=rdmacm UCX_CM_USE_ALL_DEVICES=n UCX_RC_TIMEOUT=50ms
log=$(mktemp)
trap 'jobs -p | xargs -r kill; wait; rm "$log"' EXIT

start() { ibvrs run --host "$1" --devices 2 -- io_demo -q -d 4096:65536 "${@:2}" >>"$log" 2>&1 & }
address() { ibvrs run --shm -- getent ahostsv4 "$1.localhost" | awk 'NR == 1 { print $1 }'; }
# What a host's adapter has received, in words of 4 bytes.
received() { ibvrs run --host "$1" -- cat "/sys/class/infiniband/$2/ports/1/counters/port_rcv_data"; }
await() {
  until "$@"; do
    ((SECONDS < 100)) || { cat "$log" && exit 1; }
    sleep 0.1
  done
}
listening() { [[ $(grep -c 'started listener' "$log") == 2 ]]; }
beyond() { (($(received "$1" "$2") > $3 + 4000000)); }
# Returns once b and c have each received 16 MB more on this rail.
flows() { for host in b c; do await beyond $host "$1" "$(received $host "$1")"; done; }

start b -p 1337
start c -p 1337
await listening
servers=()
for name in {shm0,shm1}.{b,c}; do servers+=("$(address "$name"):1337"); done
start a -o read,write -w 8 -a 2 -i 0 -y 0.2 "${servers[@]}"
flows shm0 && flows shm1
echo "Both rails carry checked traffic."

ibvrs fault cut --device shm0
await grep -q 'detected error' "$log"
stalled=$(received b shm0)
flows shm1
[[ $(received b shm0) == "$stalled" ]]
echo "shm0 is cut, and its connections have failed. The traffic goes on over shm1."

ibvrs fault heal
flows shm0
echo "shm0 is healed, and the client has connected over it again."
# Wrong data would have ended one of the three.
[[ $(jobs -pr | wc -l) == 3 ]]
