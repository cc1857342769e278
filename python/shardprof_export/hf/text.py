"""Tokenises sentences into arrays for a model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

from shardprof_export import quiet
from shardprof_export.errors import ExportError, note
from shardprof_export.hf import architecture, hub
from shardprof_export.model import Model

_FROM_TEXT = ("input_ids", "attention_mask", "decoder_input_ids")
_WAY_OUT = "leave out --text"


def load_tokenizer(repo: str, revision: str | None, *, trust_remote_code: bool) -> Any:
    quiet.transformers_progress()
    with hub.access(repo, _WAY_OUT, revision), architecture.never_asking():
        try:
            tokenizer: Any = AutoTokenizer.from_pretrained(
                repo, revision=revision, trust_remote_code=trust_remote_code
            )
        except Exception as error:
            # transformers may have fallen back on a class of its own, and then blames the files.
            settings = hub.read_optional_json(repo, "tokenizer_config.json", revision)
            if settings.get("auto_map") and not trust_remote_code:
                raise ExportError(
                    f"the tokenizer of {repo} needs its own code to be run; "
                    f"read that code and add --trust-remote-code, or {_WAY_OUT}"
                ) from error
            raise
    # Given no files, transformers makes a tokenizer that knows no words.
    needed = set(tokenizer.vocab_files_names.values())
    present = {path.name for path in hub.local_files(repo, revision)}
    if needed and present.isdisjoint({*needed, "tokenizer.json"}):
        raise ExportError(f"{repo} has no tokenizer on this machine; add its files, or {_WAY_OUT}")
    return tokenizer


def _first_set(*ids: int | None) -> int:
    return next((value for value in ids if value is not None), 0)


def tokenise(
    model: Model, sentences: Sequence[str], *, trust_remote_code: bool
) -> dict[str, NDArray[np.int64]]:
    """One array for each input, in their order, with a row for each sentence."""
    others = [item for item in model.inputs if item.name not in _FROM_TEXT or len(item.shape) != 1]
    if others or model.vocabulary is None:
        raise ExportError(
            f"{model.name} takes {others[0]}, which sentences cannot give; {_WAY_OUT}"
            if others
            else f"{model.name} comes with no tokenizer; {_WAY_OUT}"
        )
    vocabulary = model.vocabulary
    tokenizer = load_tokenizer(vocabulary.repo, model.revision, trust_remote_code=trust_remote_code)
    # Padding is masked, so any id serves where there is none for it.
    pad_id = _first_set(tokenizer.pad_token_id, vocabulary.pad_id, tokenizer.eos_token_id)

    arrays = {}
    for item in model.inputs:
        (tokens,) = item.shape
        rows = tokenizer(list(sentences), truncation=True, max_length=tokens)["input_ids"]
        if item.name == "decoder_input_ids":
            # As in training: the decoder reads the sentence one token late.
            rows = [[_first_set(vocabulary.decoder_start_id, pad_id), *row] for row in rows]
        array = np.full((len(rows), tokens), 0 if item.marks_padding else pad_id, dtype=np.int64)
        # On the right whatever the tokenizer prefers, so that tokens keep their positions.
        for target, row in zip(array, rows, strict=True):
            target[: len(row)] = 1 if item.marks_padding else row[:tokens]
        if item.limit is not None and array.max() >= item.limit:
            raise ExportError(
                f"the tokenizer of {model.name} gives the id {array.max()}, but the model knows "
                f"only {item.limit} tokens; use the tokenizer that it was made for, or {_WAY_OUT}"
            )
        arrays[item.name] = array

    (tokens,) = model.inputs[0].shape
    if cut := sum(len(row) > tokens for row in tokenizer(list(sentences))["input_ids"]):
        note(f"{cut} of {len(sentences)} sentences were cut to {tokens} tokens; see --seq-len")
    return arrays
