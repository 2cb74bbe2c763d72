#!/usr/bin/env bash
# onenode.sh DIR [CGROUP]: a Slurm cluster of one node with one GPU, while this process and its parent live. Needs root.
#
# It has namespaces of its own and writes only under DIR. A client needs SLURM_CONF=DIR/slurm.conf and its network.
#
# CGROUP is the folder of an empty cgroup in the v1 freezer hierarchy, which the caller makes and removes. With it,
# Slurm uses proctrack/cgroup, and sees only that cgroup and those that it makes beneath it.
set -euo pipefail
cgroup=${2:-}
if [ $$ != 1 ]; then
    if [ -n "$cgroup" ]; then
        echo $$ >"$cgroup/cgroup.procs"
    fi
    exec setpriv --pdeathsig KILL unshare --pid --mount-proc --cgroup --net --uts --ipc --kill-child "$0" "$@"
fi
cd "${1:?usage: $0 DIR [CGROUP]}"
export SLURM_CONF=$PWD/slurm.conf

# This hides the machine's cgroups. In the new cgroup namespace, a mount of the hierarchy has CGROUP as its root.
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
proctrack=linuxproc
if [ -n "$cgroup" ]; then
    proctrack=cgroup
    mkdir /sys/fs/cgroup/freezer
    mount -t cgroup -o freezer cgroup /sys/fs/cgroup/freezer
fi
echo "CgroupPlugin=cgroup/v1" >cgroup.conf

mkdir state spool
echo "Name=gpu File=/run/nvidia0" >gres.conf
# Slurm schedules as often as it can, and has no accounting, MPI or binding to pay for.
# With an epilog, even an idle one, the next job is scheduled at once. Without, it waits for a tick of one second.
cat >"$SLURM_CONF" <<END
ClusterName=one
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD/state
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdSpoolDir=$PWD/spool
SlurmdPidFile=$PWD/slurmd.pid
SlurmdLogFile=$PWD/slurmd.log
MailProg=/bin/true
Epilog=/bin/true
MpiDefault=none
ProctrackType=proctrack/$proctrack
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:1
PartitionName=main Nodes=localhost Default=YES
END

hostname localhost
mount -t tmpfs -o mode=755 tmpfs /run
mknod /run/nvidia0 c 195 0
ip link set lo up
ip address add 192.0.2.1/32 dev lo  # Slurm resolves no IPv4 address on a host that has only 127.0.0.1.
(umask 077 && head -c 128 /dev/urandom >munge.key)
munged --force --socket="$PWD/munge.socket" --key-file="$PWD/munge.key" --log-file="$PWD/munge.log" \
    --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed"
slurmctld
slurmd
touch up
sleep infinity &
wait
