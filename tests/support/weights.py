"""Abstract variables to load into, and safetensors files that are written by hand."""

import json

import jax
from jax.sharding import PartitionSpec as P


def abstract(tree, mesh=None, spec=P()):
    sharding = mesh and jax.NamedSharding(mesh, spec)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def write_raw(path, data=b"", **fields):
    header = json.dumps({"w": {"data_offsets": [0, len(data)], **fields}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
