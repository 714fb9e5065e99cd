"""Turns a text file with one sentence to a line into samples for a BERT-like model.

python examples/tokenize_sentences.py tokenizer.json sentences.txt samples.npz
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

TOKENS = 64


def main(tokenizer_file: str, text_file: str, output: str) -> None:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    lines = [line for line in Path(text_file).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    ids, mask = np.zeros((2, len(lines), TOKENS), np.int64)
    for row, line in enumerate(lines):
        encoded = tokenizer.encode(line)
        tokens = [token for token, real in zip(encoded.ids, encoded.attention_mask, strict=True) if real]
        tokens = tokens[:-1][: TOKENS - 1] + tokens[-1:]  # A long line keeps its end marker.
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    np.savez(output, input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
