#!/bin/bash
# Runs as a service in the guest that `run` makes: once to install, and again after a reboot.
set -uo pipefail
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root
cd /

expect() { # WHAT EXPECTED FOUND
    if [[ $3 == $2 ]]; then echo "ok    $1"; else echo "WRONG $1: expected '$2', found '$3'"; touch /opt/failed; fi
}
eventually() { # WHAT EXPECTED COMMAND ...
    local end=$((SECONDS + 60))
    until [[ $("${@:3}" 2>&1) == $2 ]] || ((SECONDS > end)); do sleep 0.3; done
    expect "$1" "$2" "$("${@:3}" 2>&1)"
}
as() { ssh -n -q -o StrictHostKeyChecking=no "$1@127.0.0.1" "${@:2}" 2>&1; } # A real login, through PAM and logind.
jobs() { gpuctl status --json | python3 -c 'import json, sys; print(*(j["state"] for j in json.load(sys.stdin)["jobs"]))'; }
fenced() { "$@" sh -c 'echo "[$(/opt/openable)]"'; }
all="\[0 1 3 5\]" none="\[\]"

first_boot() {
    uname -r; systemctl --version | head -1; stat -f -c 'cgroup root: %T' /sys/fs/cgroup
    PYTHONPATH=/opt/site python3 -c 'import pathlib; from gpurun.driver import standin; standin.build(pathlib.Path("/opt/driver"))'
    ln -s /opt/driver/lib*.so.1 /usr/lib
    ssh-keygen -q -N '' -t ed25519 -f /root/.ssh/id_ed25519
    for user in ann bob; do
        useradd -m -s /bin/bash $user
        install -D -o $user /root/.ssh/id_ed25519.pub /home/$user/.ssh/authorized_keys
    done
    PYTHONPATH=/opt/site python3 -c 'from gpurun.cli.entry import gpuctl; gpuctl()' install --yes --guard
    for minor in 0 1 3 5; do echo "c /dev/nvidia$minor 0666 - - - 195:$minor"; done >/etc/tmpfiles.d/nvidia.conf
    systemd-tmpfiles --create nvidia.conf

    expect "root is not fenced" "$all" "$(fenced env)"
    expect "a login opens no GPU" "" "$(as ann /opt/openable)"
    expect "nor does a service" "$none" "$(fenced systemd-run -qP --uid=ann)"
    expect "nor a user's own service" "" "$(as ann systemd-run --user -qP /opt/openable)"
    # Under emulation, the first reading can be slow enough for a notice to come first.
    expect "a lease opens its own" "3 5" "$(as ann gpurun --devices 0,2 /opt/openable | tail -1)"
    expect "also in a service" "\[5\]" "$(fenced systemd-run -qP --uid=ann gpurun)"
    expect "a device policy of systemd's still counts" "$none" "$(fenced systemd-run -qP --uid=ann -p DevicePolicy=closed gpurun)"
    expect "no_new_privs is named" "*no_new_privs*" "$(systemd-run -qP --uid=ann -p NoNewPrivileges=yes gpurun true 2>&1)"
    expect "the guard is on without a profile" "* ????????-????-????-????-????????????" "$(as ann python3 /opt/cuda_job.py)"
    expect "a hard limit of the caller's is lifted" "5" "$(as ann 'ulimit -f 1; ulimit -v 400000; gpurun /opt/openable')"
    expect "a job stays in its session" "0::/user.slice/user-1000.slice/session-*.scope/gpurun-job-*" \
        "$(as ann gpurun grep ^0:: /proc/self/cgroup)"
    expect "but not beneath user@.service" "0::/user.slice/user-1000.slice/gpurun-job-*" \
        "$(as ann systemd-run --user -q --scope gpurun grep ^0:: /proc/self/cgroup)"
    expect "where the fence is the same" "0" "$(as ann systemd-run --user -q --scope gpurun --devices 1 /opt/openable)"
    expect "doctor finds nothing wrong" "*status 0" "$(as bob 'gpuctl doctor; echo status $?')"

    systemctl set-property user-1000.slice MemoryMax=200M
    local greedy="gpurun python3 -c 'b = b\"x\" * (400 << 20)'"
    expect "the user's memory limit holds in a job" "*status 137*" "$(as ann "$greedy; echo status \$?")"
    expect "also above user@.service" "*status 137*" "$(as ann "systemd-run --user -q --scope $greedy; echo status \$?")"
    systemctl set-property user-1000.slice MemoryMax=infinity

    local job
    job=$(as ann "gpurun -d --devices 3 sh -c 'until [ -e /tmp/go ]; do sleep 0.2; done; /opt/openable'")
    systemctl daemon-reload
    systemctl daemon-reexec
    expect "a detached job outlives its login, and a reload" "running" "$(jobs)"
    touch /tmp/go
    expect "with its GPU" "1" "$(as ann "gpuctl wait $job && gpuctl logs $job")"

    job=$(as bob gpurun -d sleep 600)
    loginctl kill-user bob
    eventually "ending a user ends their job" "" jobs
    # The supervisor is killed too. On this kernel, the status is then known only if init has not reaped the job yet.
    eventually "but not its keeper, which records that" "*@(was killed by SIG*|ended with an unknown exit status.)" gpuctl why "$job"

    systemd-run -q --unit=runner --uid=bob gpurun sleep 600
    eventually "a service's job starts" "running" jobs
    systemctl stop runner
    eventually "and ends when the service is stopped" "" jobs

    # Ann restarts her queue with the manual's line for cron, and Bob with its unit.
    as ann gpurun -d -g all -n interrupted sleep 600 >/dev/null
    as ann "mkdir -p .local/bin; ln -s /usr/local/bin/gpuctl .local/bin; grep ^@reboot /opt/background.md | crontab -"
    as bob "mkdir -p .local/bin .config/systemd/user; ln -s /usr/local/bin/gpuctl .local/bin
        sed -n '/^\[Unit\]/,/^WantedBy/p' /opt/background.md >.config/systemd/user/gpurun-queue.service
        systemctl --user -q enable gpurun-queue"
    loginctl enable-linger bob
    for user in ann bob; do as $user "SECRET=$user gpurun -d sh -c 'echo \$SECRET \$(/opt/openable | wc -w) >queued'" >/dev/null; done
    gpuctl reserve -t 2h --devices 3 --for bob >/dev/null 2>&1
    cat >/etc/systemd/system/early.service <<'UNIT'
[Service]
Type=oneshot
User=ann
ExecStart=/opt/openable
StandardOutput=file:/opt/early
[Install]
WantedBy=basic.target
UNIT
    systemctl -q enable early
    touch /opt/installed
    sync
    echo b >/proc/sysrq-trigger # As a power cut does it.
}

second_boot() {
    expect "after a reboot the fence stands before any service" "1 0" "$(wc -lw </opt/early | xargs)"
    eventually "cron has restarted a queue" "ann 1" cat /home/ann/queued
    eventually "and so has a user's unit" "bob 1" cat /home/bob/queued
    expect "a login opens no GPU" "" "$(as ann /opt/openable)"
    eventually "the reservation is still there" "reserved" jobs
    expect "and serves its holder" "1" "$(as bob gpurun /opt/openable)"
    expect "the interrupted job is in the history" "*lost: the machine went down*" "$(gpuctl history --csv | grep interrupted)"
    systemctl start machine.slice
    eventually "an exempt slice is exempt once it exists" "$all" fenced systemd-run -qP --uid=ann --slice=machine.slice
    expect "no unit has failed" "" "$(systemctl --failed --no-legend)"

    as bob systemctl --user stop gpurun-queue
    gpuctl uninstall --yes
    expect "uninstall opens every GPU" "0 1 3 5" "$(as ann /opt/openable)"
    expect "and leaves only the ledgers" $'/var/lib/gpurun\n/var/tmp/gpurun' \
        "$(find /etc /usr /var /sys/fs/cgroup -iname '*gpu[rc][ut][nl]*' -prune | sort; grep gpurun /etc/environment)"
    [ -e /opt/failed ] || echo "ALL PASSED"
    sleep 1
    systemctl -f poweroff
}

if [ -e /opt/installed ]; then second_boot; else first_boot; fi
