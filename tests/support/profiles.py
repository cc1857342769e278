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
    path.write_text(yaml.dump(content, Dumper=yaml.CSafeDumper, sort_keys=False))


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


def write_generation_profile(path, blocks, token_s=0.001, window=None, **keys):
    """An embedding, blocks of 10 MB with 1 kB of cache a token, and a head. The ends take no time.

    A block takes `token_s` for each user of a batch or token of a prompt, and as much again once.
    """

    def layer(is_block):
        def point(phase, batch, context):
            tokens = context if phase == "prefill" else batch
            time = is_block * token_s * (1 + tokens)
            return {
                "phase": phase,
                "batch": batch,
                "context": context,
                "time": time,
                "peak_bytes": 0,
            }

        points = [point("prefill", 1, 100)]
        points += [point("decode", batch, context) for batch in (1, 8) for context in (4, 200)]
        return row(
            is_block * 2 * token_s,
            memory=10.0 * is_block,
            peak_bytes=0,
            bytes_in=1000,
            bytes_out=1000,
            kv_bytes_per_token=1000 * is_block,
            **({"kv_window": window} if window and is_block else {}),
            points=points,
        )

    rows = [layer(False), *(layer(True) for _ in range(blocks)), layer(False)]
    names = ["embed", *(f"layers.{index}" for index in range(blocks)), "head"]
    structure = [{"module": name, "blocks": int("." in name), "holds": [name]} for name in names]
    generation = {"prompt": 100, "gen": 100, "context": 200, "users": 1, "positions": 100_000}
    described = {"format_version": 2, "batch_size": 1, "generation": generation}
    write_profile(path, rows, **{**described, "structure": structure, **keys})


def training_row(forward, backward=None, optimizer=0.0, saved=20 * MB, **keys):
    """A layer of 10 MB, with 30 MB of gradients and state, that keeps 1 MB if it recomputes."""
    backward = 2 * forward if backward is None else backward
    figures = {
        "forward_time": forward,
        "backward_time": backward,
        "optimizer_time": optimizer,
        "saved_bytes": saved,
        "peak_bytes": saved,
        "gradient_bytes": 10 * MB,
        "optimizer_bytes": 20 * MB,
        "master_bytes": 0,
        "optimizer_peak_bytes": 0,
        "saved_recomputing_bytes": MB,
        "gradient_out_bytes": MB,
    }
    return row(forward + backward, **figures | keys)


def write_training_profile(path, rows, **keys):
    """Each of the rows may be just a forward time."""
    rows = [item if isinstance(item, dict) else training_row(item) for item in rows]
    write_profile(path, rows, **{"format_version": 2, "training": {"optimizer": "adamw"}, **keys})
