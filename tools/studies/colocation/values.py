"""Executing tenants together, in one image of the chip's memories."""

from collections.abc import Sequence

import numpy as np

from npucc.backend_sim.execution.executor import execute
from npucc.backend_sim.execution.memory import Memories, Memory
from npucc.backend_sim.timing.layout import Placement
from npucc.tools.checking.verdicts import Check
from npucc.tools.studies.colocation.tenants import Prepared


def check_together(
    tenants: Sequence[Prepared], placements: Sequence[Placement]
) -> dict[int, Check | None]:
    """Execute a request of each tenant that has values, at the addresses where it is timed.

    Each is interrupted halfway by the next, so all have live values in memory at once.
    """
    running = [
        (placement, tenant, tenant.workload)
        for placement in placements
        if (tenant := tenants[placement.number]).workload is not None
        and tenant.workload.example_inputs is not None
    ]
    memories = _in_one_image([placement for placement, _, _ in running])
    checks: dict[int, Check | None] = {}

    def run_next() -> None:
        placement, tenant, workload = running.pop()
        assert workload is not None and workload.example_inputs is not None
        binary = tenant.program.binary
        check = workload.value_check(tenant.program)

        def observe(layer: int, own: Memories) -> None:
            if check:
                check.observe(layer, own)
            if running and layer >= (len(binary.manifest.layers) - 1) // 2:
                run_next()

        inputs = workload.example_inputs
        outputs = execute(
            tenant.program.launch, inputs, observe, memories[placement.number]
        ).outputs
        checks[placement.number] = check.judge(outputs) if check else None

    while running:
        run_next()
    return checks


def _in_one_image(placements: Sequence[Placement]) -> dict[int, Memories]:
    dram_ends: dict[tuple[int, ...], int] = {}
    shared_end = 0
    for each in placements:
        manifest = each.job.binary.manifest
        end = each.base_address + manifest.dram_bytes
        dram_ends[each.channels] = max(dram_ends.get(each.channels, 0), end)
        shared_end = max(shared_end, each.shared_address + manifest.shared_bytes)
    drams = {channels: Memory.fresh("DRAM", end).data for channels, end in dram_ends.items()}
    shared = np.empty(shared_end, np.uint8)
    memories = {}
    for each in placements:
        memories[each.number] = own = Memories(each.job.binary)
        own.move_into(drams[each.channels][each.base_address :], shared[each.shared_address :])
    return memories
