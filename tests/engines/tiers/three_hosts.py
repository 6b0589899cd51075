"""Runs `elastic_job` on three hosts, and pulls the cable of one.

This is the first process of new network, mount and process namespaces. So nothing that it sets up shows
outside them, and all that it starts ends with it.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

HOSTS = {f"node{number}": f"10.0.0.{number + 1}" for number in range(3)}


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def wire(folder):
    lines = [f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **HOSTS}.items()]
    (folder / "hosts").write_text("".join(lines))
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    shell("mount -t tmpfs tmpfs /run; ip link add switch type bridge; ip link set switch up")
    for name, address in HOSTS.items():
        shell(f"""
            ip netns add {name}
            ip link add to-{name} type veth peer name eth0 netns {name}
            ip link set to-{name} master switch up
            ip -n {name} address add {address}/24 dev eth0
            ip -n {name} link set eth0 up
            ip -n {name} link set lo up
        """)


def start_agent(name, folder):
    boot = f'hostname {name}; mount -t tmpfs tmpfs /dev/shm; exec "$@"'
    conf = (
        f"is_host={int(name == 'node0')},last_call_timeout=5,keep_alive_interval=1,keep_alive_max_attempt=6"
    )
    command = [
        *("nsenter", f"--net=/run/netns/{name}", "unshare", "--uts", "--mount", "sh", "-ec", boot, "sh"),
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--nproc-per-node=1"),
        *("--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=node0:29500", "--rdzv-id=job"),
        *(f"--rdzv-conf={conf}", str(Path(__file__).with_name("elastic_job.py")), str(folder)),
    ]
    settings = {
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    return subprocess.Popen(command, env=os.environ | settings)


def main(folder):
    agents = [start_agent(name, folder) for name in HOSTS]
    while len(list(folder.glob("replicated-*"))) < len(HOSTS):
        assert all(agent.poll() is None for agent in agents), "an agent has ended early"
        time.sleep(0.02)
    persisted = sorted(path.parent.name for path in folder.glob("run/*/manifest.json"))
    shell("ip link set to-node2 down")
    (folder / "cut").write_text(json.dumps(persisted))
    assert [agent.wait() for agent in agents[:2]] == [0, 0]


if __name__ == "__main__":
    wire(Path(sys.argv[1]))
    if "--wire-only" not in sys.argv:
        main(Path(sys.argv[1]))
