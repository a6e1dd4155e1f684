#!/bin/bash
# Runs a command on two nodes, with NODE set to 0 and 1. Start it under `unshare --user --map-root-user --net`.
#
# The nodes are network namespaces with two links between them: `front` (10.77.0.x) and `fast` (10.78.0.x). As on
# Debian, each node finds its own name at 127.0.1.1, and the other's on `front`.
set -euo pipefail
folder=$1
shift

for node in 0 1; do
    printf '127.0.0.1 localhost\n127.0.1.1 node%s\n10.77.0.%s node%s\n' $node $((2 - node)) $((1 - node)) >"$folder/hosts$node"
    unshare --net --uts --mount bash -c '
        mount --bind "$0/hosts$1" /etc/hosts && hostname "node$1" && touch "$0/apart$1"
        until [[ -e $0/linked ]]; do sleep 0.05; done
        for link in front:77 fast:78; do
            ip address add "10.${link#*:}.0.$(($1 + 1))/24" dev "${link%:*}" && ip link set "${link%:*}" up
        done
        ip link set lo up
        NODE=$1 exec "${@:2}"' "$folder" $node "$@" &
    nodes+=($!)
    until [[ -e $folder/apart$node ]]; do kill -0 $! && sleep 0.05 || exit 1; done
done
for link in front fast; do
    ip link add name $link netns "${nodes[0]}" type veth peer name $link netns "${nodes[1]}"
done
touch "$folder/linked"
wait "${nodes[0]}" && wait "${nodes[1]}"
