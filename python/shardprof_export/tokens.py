"""Turns text into a decoder's ids and back, with the tokenizer that was saved beside its layers.

`encode FOLDER TEXT` prints a list of ids. `decode FOLDER IDS` prints the text, as JSON too.
"""

import json
import sys
from pathlib import Path

FILE = "shardprof_tokenizer.json"


def _answer(action: str, folder: str, given: str) -> object:
    from tokenizers import Tokenizer  # noqa: PLC0415 (its absence is a message)

    tokenizer = Tokenizer.from_str(Path(folder, FILE).read_text("utf-8"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if action == "encode":
        return tokenizer.encode(given).ids
    return tokenizer.decode(json.loads(given), skip_special_tokens=False)


if __name__ == "__main__":
    try:
        print(json.dumps(_answer(*sys.argv[1:])))
    except Exception as error:  # noqa: BLE001 (the library raises plain ones)
        print(f"cannot use the model's tokenizer: {error}")
        sys.exit(1)
