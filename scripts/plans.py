"""Records what becomes of seeded random models on random chips, to compare two checkouts.

Usage: python scripts/plans.py record FILE [--every N]
       python scripts/plans.py compare BEFORE AFTER

Each model is also run in the runtime, against PyTorch. `compare` fails if one has stopped working,
or has more delegates, host operators or transposes.
"""

import argparse
import hashlib
import importlib
import json
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

# The module, its function that deploys the model of one seed, and the number of seeds.
FAMILIES = {
    "chip": ("legalization.test_random_chips", "random_run", 120),
    "net": ("quantization.test_random_nets", "random_run", 160),
    "line": ("quantization.test_random_nets", "random_line", 20),
}
COUNTS = ("delegates", "on the host", "transposes")


def start() -> None:
    importlib.import_module("speed").tune_torch()
    warnings.simplefilter("ignore")


def outcome(family: str, seed: int) -> dict[str, Any]:
    import support

    module, function, _ = FAMILIES[family]
    try:
        lowered = getattr(importlib.import_module(module), function)(seed).lowered
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:300]}
    host, delegates = support.host_ops(lowered), support.delegated_ops(lowered)
    pte = lowered.to_executorch().buffer
    return {
        "delegates": len(delegates),
        "on the host": sum("quantize" not in name for name in host),
        "transposes": sum("permute" in name for ops in (host, *delegates) for name in ops),
        "plan": [host, *delegates],
        "reasons": sorted(support.reasons(lowered)),
        "bytes": len(pte),
        "file": hashlib.sha256(pte).hexdigest(),
    }


def record(file: Path, every: int) -> None:
    cases = [(name, n) for name, (*_, count) in FAMILIES.items() for n in range(0, count, every)]
    with ProcessPoolExecutor(initializer=start) as pool:
        outcomes = pool.map(outcome, *zip(*cases, strict=True))
        found = {f"{name} {n}": each for (name, n), each in zip(cases, outcomes, strict=True)}
    file.write_text(json.dumps(found, indent=1))


def compare(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Print each difference, and return whether nothing is worse."""
    worse = 0
    for name, new in after.items():
        old = before[name]
        if "error" in old or "error" in new:
            print(f"{name}: {old.get('error', 'ran')} -> {new.get('error', 'runs')}")
            worse += "error" not in old
        elif changed := [key for key in new if new[key] != old[key]]:
            is_worse = any(new[key] > old[key] for key in COUNTS)
            texts = [f"{k} {old[k]} -> {new[k]}" if type(new[k]) is int else k for k in changed]
            print(f"{name}: {', '.join(texts)}{' (WORSE)' if is_worse else ''}")
            worse += is_worse
    same = sum(new == before[name] for name, new in after.items())
    print(f"Of {len(after)} models, {same} are the same in every byte, and {worse} are worse.")
    for key in COUNTS:
        old, new = (sum(each[name].get(key, 0) for name in after) for each in (before, after))
        print(f"{key}: {old} -> {new}")
    return not worse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth seed")
    options = parser.parse_args()
    if options.command == "record":
        record(options.files[0], options.every)
    elif not compare(*(json.loads(file.read_text()) for file in options.files)):
        sys.exit(1)


if __name__ == "__main__":
    main()
