"""`learners inspect`: what a checkpoint directory holds, from its manifests."""

from typing import Any

import yaml

from learners.checkpoint.manifest import Manifest
from learners.checkpoint.store import Store
from learners.errors import CheckpointError
from learners.reports import render


def inspect(directory: str) -> render.Report:
    store = Store(directory)
    newest = store.newest_sound(None, store.manifest, set_aside=False)
    facts: dict[str, Any] = {
        "directory": str(store.directory),
        "steps": [_step(store, step) for step in store.steps()],
        "set_aside": sorted(path.name for path in store.directory.glob("*.damaged*")),
        "step": newest.step,
        "learners": _owners(newest, average=False),
        "averages": _owners(newest, average=True),
        "extra": newest.extra,
        "config": newest.config,
    }
    steps = [[s["step"], render.size(s["bytes"]), s["problem"] or ""] for s in facts["steps"]]
    owners = [
        [name, " > ".join(x["algorithms"]) or kind, x["leaves"], render.size(x["bytes"])]
        for kind, group in (("stateless", facts["learners"]), ("average", facts["averages"]))
        for name, x in group.items()
    ]
    document: render.Document = [
        render.Table(f"Steps in {store.directory}", ["step", "size in memory", ""], steps),
        *(f"Set aside: {name}" for name in facts["set_aside"]),
        render.Table(f"State at step {newest.step}", ["owner", "kind", "leaves", "size"], owners),
        *([f"\nExtra: {newest.extra}"] if newest.extra is not None else []),
        "\nConfig\n" + yaml.safe_dump(newest.config, sort_keys=False, default_flow_style=None, allow_unicode=True),
    ]
    return render.Report(facts, document)


def _step(store: Store, step: int) -> dict[str, Any]:
    try:
        return {"step": step, "bytes": sum(record.bytes for record in store.manifest(step).records), "problem": None}
    except CheckpointError as error:
        return {"step": step, "bytes": 0, "problem": str(error)}


def _owners(manifest: Manifest, average: bool) -> dict[str, dict[str, Any]]:
    records = [r for r in manifest.records if r.slot.owner and (r.slot.kind == "average") == average]
    owners = {}
    for name in sorted({record.slot.owner for record in records}):
        mine = [record for record in records if record.slot.owner == name]
        owners[name] = {
            "algorithms": list(dict.fromkeys(record.slot.algorithm for record in mine if record.slot.algorithm)),
            "leaves": len({record.slot.leaf for record in mine} - {None}),
            "bytes": sum(record.bytes for record in mine if record.slot.kind != "variable"),
        }
    return owners
