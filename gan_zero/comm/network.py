"""The network interface for the messages between hosts, in a job whose tensors travel by NCCL.

Left alone, gloo listens on the address of the host's name. Many systems map that to 127.0.1.1, which no other node can
reach. NCCL never looks at the name, so nothing has shown the fault before our first message.
"""

import contextlib
import ipaddress
import os
import socket
from typing import NamedTuple

import psutil
import torch.distributed as dist

from gan_zero import torch_private
from gan_zero.patching import patched_items

_LOCAL_ONLY = "^lo,docker,virbr"  # What NCCL passes over unless it is told otherwise.


class Interface(NamedTuple):
    """A network interface, with one of its addresses."""

    name: str
    address: str


def route_to_master() -> str | None:
    """This host's address on the way to the process group's store."""
    store = torch_private.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return _route_to(store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR"))


def if_routable(address: str | None) -> str | None:
    """The address, or `None` if other nodes can't reach it."""
    return None if address is None or _is_loopback(address) else address


def find_interface(route: str | None, other: str | None) -> Interface:
    """Return the interface named for gloo, else the one that NCCL was given, else the one that reaches the master.

    `route` is this rank's `route_to_master()`, and `other` is that of any rank that has one `if_routable`.
    """
    # On the master's own node, only the other nodes show the way.
    return choose(_interfaces(), if_routable(route) or _route_to(other or route))


def listening_on(interface: Interface | None) -> contextlib.AbstractContextManager[None]:
    """A context in which new gloo groups listen on this interface. Torch's only public setting is the variable."""
    named = os.environ.get("GLOO_SOCKET_IFNAME") or (interface and interface.name)
    return patched_items(os.environ, GLOO_SOCKET_IFNAME=named)


def choose(interfaces: list[Interface], route: str | None) -> Interface:
    """Pick as `find_interface` says. `route` is this host's address on the way to the other ranks, if that is known."""
    for variable, prefix in (("GLOO_SOCKET_IFNAME", "="), ("NCCL_SOCKET_IFNAME", "")):
        if pattern := os.environ.get(variable):
            allowed = _matching(interfaces, prefix + pattern)
            if not allowed:
                names = ", ".join(dict.fromkeys(interface.name for interface in interfaces))
                raise RuntimeError(f"{variable}={pattern} names no network interface that is up. Use one of {names}.")
            break
    else:
        allowed = interfaces if route else _matching(interfaces, _LOCAL_ONLY) or interfaces
    return min(allowed, key=lambda interface: (interface.address != route, _is_loopback(interface.address)))


def _matching(interfaces: list[Interface], pattern: str) -> list[Interface]:
    """Filter by NCCL's notation: beginnings of names, or whole names after `=`; and all but those after `^`."""
    excludes, exact = pattern.startswith("^"), pattern.removeprefix("^").startswith("=")
    names = tuple(filter(None, pattern.lstrip("^=").split(",")))
    return [each for each in interfaces if (each.name in names if exact else each.name.startswith(names)) != excludes]


def _interfaces() -> list[Interface]:
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    return [
        Interface(name, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family == family and "%" not in entry.address  # Not IPv6's link-local ones.
    ]


def _route_to(host: str | None) -> str | None:
    """The address that this host would send from. Connecting a datagram socket sends nothing."""
    if host is None:
        return None
    try:
        family, kind, _, _, destination = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first.
        with socket.socket(family, kind) as probe:
            probe.connect(destination)
            return probe.getsockname()[0]
    except OSError:
        return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
