#!/bin/sh
# Five jobs for two GPUs. scripts/demo runs this in the sandbox.
cd "$(dirname "$0")" || exit

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

for name in resnet bert vit unet gpt; do
    echo "\$ gpurun -w python3 train.py $name 4 &"
    gpurun -w python3 train.py "$name" 4 2>&1 | cat &
    sleep 0.4
done
show gpuctl status
echo
wait
show gpuctl history
