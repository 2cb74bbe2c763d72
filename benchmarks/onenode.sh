#!/usr/bin/env bash
# onenode.sh DIR: a Slurm cluster of one node with one GPU, for as long as this process and its parent live. Needs root.
#
# It has namespaces of its own and writes only under DIR. A client needs SLURM_CONF=DIR/slurm.conf and its network.
set -euo pipefail
if [ $$ != 1 ]; then
    exec setpriv --pdeathsig KILL unshare --pid --mount-proc --net --uts --ipc --kill-child "$0" "$@"
fi
cd "${1:?usage: $0 DIR}"
export SLURM_CONF=$PWD/slurm.conf

mkdir state spool
echo "Name=gpu File=/run/nvidia0" >gres.conf
# Slurm schedules as often as it can, and has no accounting, MPI or binding to pay for. Real sites track processes with
# proctrack/cgroup, but that would write to this machine's own cgroups, which no namespace makes private.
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
ProctrackType=proctrack/linuxproc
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
