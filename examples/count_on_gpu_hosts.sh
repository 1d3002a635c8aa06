#!/usr/bin/env bash
# Count on all the GPUs of several hosts, over TLS.
#
#     ./count_on_gpu_hosts.sh "gpu1 gpu2 gpu3" /shared/brain.ome.zarr -o out
#
# Run it in a folder that all hosts see. They need ssh without a password, and this same environment, with
# bigcount[cuda13] or [cuda12], at the same path. INTERFACE names the network that they share.
set -euo pipefail
hosts=$1
shift
network=(--protocol tls --interface "${INTERFACE:-eth0}" --dashboard-address 127.0.0.1:0)

run=$(mktemp -d "$PWD/dask.XXXXXX")  # only you can read it
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -r "$run"' EXIT  # workers end with their scheduler
openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=bigcount -keyout "$run/key" -out "$run/cert" 2>/dev/null
tls=(--tls-ca-file "$run/cert" --tls-cert "$run/cert" --tls-key "$run/key")
# This host takes them from dask's configuration, since `dask scheduler` refuses --tls-* together with --interface.
export DASK_DISTRIBUTED__COMM__TLS__{CA_FILE,SCHEDULER__CERT,CLIENT__CERT}="$run/cert"
export DASK_DISTRIBUTED__COMM__TLS__{SCHEDULER,CLIENT}__KEY="$run/key"

dask scheduler --scheduler-file "$run/scheduler.json" --port 0 "${network[@]}" 2>scheduler.log &
for host in $hosts; do
    # One process a GPU. Of its two threads, one reads while the other computes.
    worker=("$(command -v dask)" cuda worker --scheduler-file "$run/scheduler.json" --nthreads 2 --death-timeout 60)
    ssh -n "$host" "$(printf '%q ' "${worker[@]}" "${network[@]}" "${tls[@]}")" >"$host.log" 2>&1 &
done

bigcount count --scheduler "$run/scheduler.json" --device cuda --wait 300 "$@"
