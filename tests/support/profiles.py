"""Results files with made-up figures."""

import yaml

MB = 10**6


def row(time, **keys):
    """A layer of 10 MB that takes and gives 1 MB, and needs 2 MB for a pass."""
    return {
        "shape_in": [[125, 250]],
        "shape_out": [[125, 250]],
        "memory": 10.0,
        "time": time,
        "weights_bytes": 10 * MB,
        "peak_bytes": 2 * MB,
        "bytes_in": MB,
        "bytes_out": MB,
        **keys,
    }


def write_yaml(path, content):
    path.write_text(yaml.safe_dump(content, sort_keys=False))


def write_profile(path, rows, **keys):
    """Each of the rows may be just a time. The runtime takes 100 MB."""
    rows = [item if isinstance(item, dict) else row(item) for item in rows]
    write_yaml(
        path,
        {
            "format_version": 1,
            "model_name": "toy",
            "dtype": "torch.float32",
            "batch_size": 8,
            "layers": len(rows),
            "runtime": {"resident_bytes": 100 * MB},
            "profile_data": [
                {"layer": i, "name": f"part{i}", **item} for i, item in enumerate(rows, 1)
            ],
            **keys,
        },
    )


def cuts(plan):
    return [(stage["layer_start"], stage["layer_end"]) for stage in plan["stages"]]
