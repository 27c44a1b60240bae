#!/bin/bash
# A SLURM of two nodes on this machine, with its files in the folder $1. It lasts until standard
# input closes. Run it in new network and process namespaces: the daemons listen on all addresses,
# and whatever they started must end with them.
set -euo pipefail
cd "$1"
mkdir state n1 n2
export SLURM_CONF=$PWD/slurm.conf
host=$(hostname -s)

{
    echo "ClusterName=test SlurmUser=root SlurmctldHost=$host(127.0.0.1)"
    echo "AuthInfo=socket=$PWD/munge.sock,cred_expire=5"
    echo "StateSaveLocation=$PWD/state SlurmdSpoolDir=$PWD/%n"
    echo "SlurmctldPidFile=$PWD/controller.pid SlurmdPidFile=$PWD/%n.pid"
    echo "SlurmctldLogFile=$PWD/controller.log SlurmdLogFile=$PWD/%n.log"
    # No cgroups, and nodes that claim more than the machine has.
    echo "ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none"
    echo "SlurmdParameters=config_overrides ReturnToService=2"
    echo "SelectType=select/cons_tres SelectTypeParameters=CR_CPU GresTypes=gpu"
    # So that a requeued job starts again within seconds.
    echo "SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0"
} | tr ' ' '\n' >"$SLURM_CONF"
for node in 1 2; do
    echo "NodeName=n$node NodeHostname=$host NodeAddr=127.0.0.1 Port=1400$node CPUs=4" \
        "RealMemory=8000 Gres=gpu:fake:4"
done >>"$SLURM_CONF"
echo "PartitionName=all Nodes=n[1-2] Default=YES State=UP" >>"$SLURM_CONF"
# SLURM hands out and binds as a GPU whatever has a device file.
for gpu in 0 1 2 3; do ln -s /dev/null "gpu$gpu"; done
echo "Name=gpu Type=fake File=$PWD/gpu[0-3]" >gres.conf

ip link set lo up
# getaddrinfo finds nothing on a machine whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mungekey --create --keyfile=munge.key
munged --force --socket="$PWD/munge.sock" --key-file="$PWD/munge.key" \
    --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -c
slurmd -N n1
slurmd -N n2
timeout 120 srun --nodes=2 true </dev/null
echo ready
cat >/dev/null
