"""Reserves the devices, or says why it cannot."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from verl_like.errors import ConfigError

logger = logging.getLogger(__name__)

# How long to wait for devices in a cluster that shows no sign of growing.
SETTLE_S = 30.0


@dataclass(frozen=True)
class Demand:
    resource: str
    nnodes: int
    per_node: int

    def __str__(self) -> str:
        return f"{self.nnodes} machine(s) with {self.per_node} free {self.resource}(s)"


@dataclass(frozen=True)
class Slot:
    """Where one worker runs."""

    group: PlacementGroup
    bundle: int
    resource: str
    size: int = 1

    def options(self, environment: dict[str, str]) -> dict[str, Any]:
        resources = {"num_cpus": self.size * (self.resource == "CPU"), "num_gpus": self.size * (self.resource == "GPU")}
        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundle)
        return resources | {"scheduling_strategy": strategy, "runtime_env": {"env_vars": environment}}

    @property
    def node(self) -> str:
        return ray.util.placement_group_table(self.group)["bundles_to_node_id"][self.bundle]


def reserve(demands: list[Demand], is_private: bool, scale_up_timeout_s: float) -> list[list[Slot]]:
    """For each demand, a slot for each worker. Those of one machine are neighbours."""
    groups: dict[int, PlacementGroup] = {}
    try:
        # The widest first, or a narrower one might take the only machines that fit it.
        for index, demand in sorted(enumerate(demands), key=lambda item: -item[1].per_node):
            groups[index] = ray.util.placement_group(
                [{demand.resource: demand.per_node}] * demand.nnodes, "STRICT_SPREAD"
            )
            _wait_for(groups[index], demands, is_private, scale_up_timeout_s)
    except BaseException:
        for group in groups.values():
            ray.util.remove_placement_group(group)
        raise
    return [
        [Slot(groups[index], node, demand.resource) for node in range(demand.nnodes) for _ in range(demand.per_node)]
        for index, demand in enumerate(demands)
    ]


def release(slots: list[list[Slot]]) -> None:
    for own in slots:
        ray.util.remove_placement_group(own[0].group)


def devices_by_node(resource: str) -> list[int]:
    return [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]


def _wait_for(group: PlacementGroup, demands: list[Demand], is_private: bool, scale_up_timeout_s: float) -> None:
    resource, wanted = demands[0].resource, " and ".join(map(str, demands))
    started = time.monotonic()
    present, has_grown = devices_by_node(resource), False
    while not group.wait(2):
        before, present, now = present, devices_by_node(resource), time.monotonic()
        if sum(present) > sum(before) or (not is_private and _is_scaling_up()):
            if not has_grown:
                logger.info("The cluster is still growing. Waiting up to %g s for %s.", scale_up_timeout_s, wanted)
            has_grown = True
        if now - started > (scale_up_timeout_s if has_grown else 5 if is_private else SETTLE_S):
            free = int(ray.available_resources().get(resource, 0))
            where = (
                "Set RAY_ADDRESS to use a cluster, or ask" if is_private else "Add machines, stop other jobs, or ask"
            )
            raise ConfigError(
                f"The run needs {wanted}. After {now - started:.0f} s, the machines have {present}, with {free} free. "
                f"{where} for less with trainer.nnodes and trainer.n_gpus_per_node."
            )


def _is_scaling_up() -> bool:
    try:
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
    except ray.exceptions.RayError:
        return False
    return bool(status.pending_launches or status.pending_nodes)
