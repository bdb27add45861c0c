"""Process groups that listen on one address, and on no other."""

import datetime
import importlib
import os
import socket
import tempfile
from dataclasses import dataclass
from typing import Any

import psutil
import torch.distributed as dist

from verl_like.config.schema.target import TargetConfig


@dataclass(frozen=True)
class Rendezvous:
    size: int
    host: str = ""
    port: int = 0
    file: str | None = None


def use_interface_of(address: str) -> None:
    """Left alone, Gloo takes the host name's address, often a loopback one that other machines cannot reach."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if address.startswith("127."):
                for library in ("NCCL", "MCCL", "FLAGCX"):
                    os.environ.setdefault(f"{library}_SOCKET_IFNAME", name)


def host_store(address: str | None, size: int, timeout_s: float) -> tuple[dist.Store, Rendezvous]:
    """Members on one machine need no address, and meet in a file: a TCP store would ask DNS for its peers' names."""
    if address is None:
        with tempfile.NamedTemporaryFile(prefix="verl_like-", delete=False) as file:
            rendezvous = Rendezvous(size, file=file.name)
        return join_store(rendezvous, timeout_s), rendezvous
    # The store's own socket would listen on every interface.
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port, timeout = listener.getsockname()[1], datetime.timedelta(seconds=timeout_s)
    store = dist.TCPStore(
        address, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, Rendezvous(size, address, port)


def join_store(rendezvous: Rendezvous, timeout_s: float) -> dist.Store:
    timeout = datetime.timedelta(seconds=timeout_s)
    if rendezvous.file is None:
        return dist.TCPStore(rendezvous.host, rendezvous.port, rendezvous.size, False, timeout)
    store = dist.FileStore(rendezvous.file, rendezvous.size)
    store.set_timeout(timeout)
    return store


def init_default_group(store: dist.Store, rank: int, size: int, target: TargetConfig, timeout_s: float) -> None:
    if target.collectives == "flagcx":
        importlib.import_module("flagcx")  # registers the back end
    backends = {"cpu": "gloo", str(target.device): target.collectives}
    backend = ",".join(f"{device}:{name}" for device, name in backends.items())
    timeout = datetime.timedelta(seconds=timeout_s)
    dist.init_process_group(
        "gloo" if backend == "cpu:gloo" else backend, store=store, rank=rank, world_size=size, timeout=timeout
    )


def separate_group(store: dist.Store, rank: int, size: int, target: TargetConfig, timeout_s: float) -> Any:
    """One that has nothing to do with the default group, so that it can be made again with other members."""
    timeout = datetime.timedelta(seconds=timeout_s)
    if target.collectives != "flagcx":
        backend: Any = dist.ProcessGroupGloo if target.collectives == "gloo" else dist.ProcessGroupNCCL
        return backend(store, rank, size, timeout)
    flagcx = importlib.import_module("flagcx")
    options: Any = dist.distributed_c10d._DistributedBackendOptions()
    options.store, options.group_rank, options.group_size, options.timeout = store, rank, size, timeout
    return flagcx.createFlagcxBackend(options, None)
