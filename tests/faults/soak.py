"""`make soak`: hundreds of seeded faults under load, on the embedded default and on the full stack."""

import argparse
import asyncio
import random
import secrets
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

from tests.faults import faults
from tests.faults.checker import Violation
from tests.faults.system import run_full_stack, run_system

_INJECTIONS_PER_ROUND = 7
_MAX_PRINTED_VIOLATIONS = 5


@dataclass
class SoakResult:
    faults: Counter = field(default_factory=Counter)
    operations: Counter = field(default_factory=Counter)
    violations: list[Violation] = field(default_factory=list)


async def run_soak(system, injections, seed, period_seconds):
    """Each round uses a new board, which is checked before a later flush can repair a wrong index."""
    result = SoakResult()
    for start_index in range(0, len(injections), _INJECTIONS_PER_ROUND):
        round_number = start_index // _INJECTIONS_PER_ROUND
        options = {
            "board": f"round-{round_number}",
            "seed": f"{seed}/{round_number}",
            "shards": (4, 1)[round_number % 2],
        }
        async with system.create_workload(
            **options, period_seconds=period_seconds, raise_on_violation=False
        ) as workload:
            for injection in injections[start_index : start_index + _INJECTIONS_PER_ROUND]:
                print(f"{time.time():.3f} {workload.board}: {injection}", flush=True)
                await faults.inject_faults(injection, system, workload)
                result.faults.update(fault.__name__ for fault in injection.faults)
        for violation in workload.violations[:_MAX_PRINTED_VIOLATIONS]:
            print(f"VIOLATION {violation.kind}: {violation.detail}", flush=True)
        result.violations += workload.violations
        result.operations += workload.counts
        result.operations["period closed"] += len({delivery.id for delivery in workload.history.deliveries})
    for error in system.list_server_errors():
        print(f"VIOLATION unexpected error: {error}")
        result.violations.append(Violation("unexpected error", error))
    return result


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=...", description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--embedded", type=int, default=120, metavar="FAULTS")
    parser.add_argument("--full", type=int, default=100, metavar="FAULTS")
    options = parser.parse_args()
    print(f"seed {options.seed}")
    results = []
    for name, start_system, faults_by_component, fault_count, period_seconds in (
        ("embedded", run_system, faults.EMBEDDED_FAULTS, options.embedded, 2),
        ("full stack", run_full_stack, faults.FULL_STACK_FAULTS, options.full, 5),
    ):
        if fault_count:
            started_at, injections = (
                time.monotonic(),
                faults.plan_injections(faults_by_component, fault_count, random.Random(options.seed)),
            )
            with start_system() as system:
                result = asyncio.run(run_soak(system, injections, options.seed, period_seconds))
            results.append((f"{name}, seed {options.seed}, {time.monotonic() - started_at:.0f} s", result))
    for title, result in results:
        print(f"\n{title}")
        _print_table(f"faults: {result.faults.total()}", result.faults)
        _print_table("operations", result.operations)
        _print_table(
            f"violations: {len(result.violations)}",
            Counter(violation.kind for violation in result.violations),
        )
    sys.exit(any(result.violations for _, result in results))


def _print_table(title, counts):
    print(f"  {title}")
    for name, count in sorted(counts.items()):
        print(f"    {name.replace('_', ' '):32}{count:>9,}")


if __name__ == "__main__":
    main()
