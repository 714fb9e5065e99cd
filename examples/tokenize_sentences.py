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
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    lines = [line for line in Path(text_file).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    encoded = tokenizer.encode_batch(lines)
    np.savez(
        output,
        input_ids=[each.ids for each in encoded],
        attention_mask=[each.attention_mask for each in encoded],
        token_type_ids=[each.type_ids for each in encoded],
    )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
