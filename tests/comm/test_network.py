"""Which network the messages between hosts take, when the tensors travel by NCCL."""

import os
import sys
from pathlib import Path

import pytest
import torch
from cluster_processes import run
from processes import SUPPORT, python_path

from gan_zero.comm.network import Interface, choose

HERE = Path(__file__).parent
INTERFACES = [
    Interface(*pair)
    for pair in [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth0", "10.0.0.2"), ("eth10", "10.1.0.2")]
]


@pytest.mark.parametrize(
    ("variables", "route", "expected"),
    [
        ({}, "10.1.0.2", "eth10"),
        ({}, "127.0.0.1", "lo"),
        ({}, None, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "eth"}, "127.0.0.1", "eth0"),
        ({"NCCL_SOCKET_IFNAME": "ib,eth"}, "10.1.0.2", "eth10"),
        ({"NCCL_SOCKET_IFNAME": "eth1"}, "10.0.0.2", "eth10"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, None, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "^=eth0,docker0"}, "10.0.0.2", "eth10"),
        ({"NCCL_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth10"}, "10.0.0.2", "eth10"),
    ],
)
def test_the_variables_come_first_and_then_the_route(monkeypatch, variables, route, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert choose(INTERFACES, route).name == expected


def test_an_interface_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_SOCKET_IFNAME": "=eth1"})
    with pytest.raises(RuntimeError, match=r"NCCL_SOCKET_IFNAME==eth1 names no.*lo, docker0, eth0, eth10"):
        choose(INTERFACES, None)


NODE = """
import os, sys
node = int(os.environ["NODE"])
os.environ.update(RANK=str(node), WORLD_SIZE="2", LOCAL_RANK="0", MASTER_ADDR="node0", MASTER_PORT="29500")
os.environ.update(NCCL_HOSTID=f"node{node}", NCCL_NET="Socket")
for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
    os.environ.pop(name, None)
os.environ.update(variable.split("=") for variable in sys.argv[1:])

import psutil, torch
import cluster_job as job
import gan_zero

model = job.networks().cuda()
job.train(model, zero := gan_zero.GANZero(model, job.optimizers(model)), 2)
assert job.distance_from_plain(model.cpu().state_dict(), 2) < 1e-4 and "GLOO_SOCKET_IFNAME" not in os.environ
peers = [each.raddr for each in psutil.Process().net_connections() if each.raddr and each.laddr.port != 29500]
print("node", node, "talks to", *sorted({peer.ip for peer in peers if peer.port != 29500}))
torch.distributed.barrier()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("variables", "network"), [([], "10.77.0"), (["NCCL_SOCKET_IFNAME=fast"], "10.78.0")])
def test_two_nodes_whose_names_lead_to_loopback_find_each_other(tmp_path, variables, network):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
    namespaces = ["unshare", "--user", "--map-root-user", "--net", "bash", HERE / "two_nodes.sh", tmp_path]
    command = [*namespaces, sys.executable, "-c", NODE, *variables]
    output = run(command, tmp_path / "log", PYTHONPATH=python_path(SUPPORT), CUDA_VISIBLE_DEVICES=visible)
    for node in (0, 1):
        (line,) = (line for line in output.splitlines() if line.startswith(f"node {node} talks to"))
        assert f"{network}.{2 - node}" in line.split()
        assert network == "10.77.0" or "10.77.0" not in line
