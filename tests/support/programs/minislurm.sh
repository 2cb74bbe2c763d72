#!/usr/bin/env bash
# A real Slurm cluster for tests: a controller and two nodes, n1 and n2, with two GPUs each. Needs root.
#
#   minislurm.sh up DIR | run DIR COMMAND... | down DIR
#
# It lives in PID, mount, network and UTS namespaces of its own, and writes only under DIR. Its GPUs are bare device nodes.
set -euo pipefail
self=$(realpath "$0")
verb=${1-}
dir=$(realpath -m "${2:?usage: $0 up DIR | run DIR COMMAND... | down DIR}")
shift 2
export PATH=$PATH:/usr/sbin:/sbin SLURM_CONF=$dir/slurm.conf

configure() {
    rm -rf "${dir:?}"/{state,munge,n1,n2}  # Of an earlier cluster.
    mkdir -p "$dir"/{state,munge,n1,n2}
    printf '127.0.0.1 localhost\n192.0.2.10 head\n192.0.2.1 n1\n192.0.2.2 n2\n' >"$dir/hosts"
    echo "Name=gpu Type=standin File=/run/nvidia[0-1]" >"$dir/gres.conf"
    cat >"$SLURM_CONF" <<END
ClusterName=mini
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=$dir/munge/socket
StateSaveLocation=$dir/state
SlurmctldPidFile=$dir/head.pid
SlurmctldLogFile=$dir/head.log
SlurmdSpoolDir=$dir/%n
SlurmdPidFile=$dir/%n.pid
SlurmdLogFile=$dir/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=n[1-2] CPUs=4 Gres=gpu:standin:2
PartitionName=main Nodes=n[1-2] Default=YES
PartitionName=second Nodes=n2
END
}

# Process 1 of the cluster. When it dies, the kernel ends everything else.
serve() {
    hostname head
    mount --bind "$dir/hosts" /etc/hosts
    mount -t tmpfs -o mode=755 tmpfs /run
    mknod /run/nvidia0 c 195 0
    mknod /run/nvidia1 c 195 1
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge/key")
    (cd "$dir/munge" && munged --force --socket="$PWD/socket" --key-file="$PWD/key" --log-file="$PWD/log" \
        --pid-file="$PWD/pid" --seed-file="$PWD/seed")
    ip link set lo up
    ip link add lan type bridge
    ip address add 192.0.2.10/24 dev lan
    ip link set lan up
    slurmctld
    for number in 1 2; do
        node=n$number
        ip netns add "$node"
        ip link add "$node" master lan up type veth peer name eth0 netns "$node"
        ip -n "$node" address add "192.0.2.$number/24" dev eth0
        ip -n "$node" link set eth0 up
        ip -n "$node" link set lo up
        nsenter --net="/run/netns/$node" unshare --uts sh -c "hostname $node && exec slurmd"
    done
    while :; do sleep 3600 & wait; done
}

# The pid of `unshare`, if it is still the one that `up` started.
keeper() {
    local pid
    pid=$(cat "$dir/pid" 2>/dev/null) && grep -qsF -- "$dir" "/proc/$pid/cmdline" && echo "$pid"
}

case $verb in
up)
    if keeper >/dev/null; then echo "a cluster is already up in $dir" >&2; exit 1; fi
    configure
    setsid unshare --pid --mount-proc --net --uts --ipc --kill-child "$self" serve "$dir" </dev/null >"$dir/up.log" 2>&1 &
    echo $! >"$dir/pid"
    until [ "$(timeout 2 "$self" run "$dir" sinfo -h -p main -t idle -o '%D %t' 2>/dev/null)" = "2 idle" ]; do
        if ((SECONDS >= 20)); then
            tail "$dir"/*.log >&2
            "$self" down "$dir"
            exit 1
        fi
        sleep 0.2
    done
    ;;
serve) serve ;;
run)
    pid=$(keeper) || { echo "no cluster is up in $dir" >&2; exit 125; }
    # The PID namespace is not entered, since nsenter would then stay between the caller and the command.
    exec nsenter --target "$pid" --net --uts --ipc unshare --mount sh -c \
        'mount --bind "$1/hosts" /etc/hosts && shift && exec "$@"' \
        - "$dir" "$@"
    ;;
down)
    if pid=$(keeper); then
        first=$(cat "/proc/$pid/task/$pid/children")
        kill -KILL "${first% }"
        while keeper >/dev/null; do sleep 0.05; done
    fi
    ;;
*) echo "usage: $0 up DIR | run DIR COMMAND... | down DIR" >&2; exit 2 ;;
esac
