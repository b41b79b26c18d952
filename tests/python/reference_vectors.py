"""The tokens and hidden states that transformers makes of a text: JSON in, JSON out.

In:  {"model": path, "text": ...}
Out: its token ids, and the normalised embedding under each kind of pooling.
"""

import json
import sys

import torch
import transformers

if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    request = json.load(sys.stdin)
    model = transformers.AutoModel.from_pretrained(request["model"], dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(request["model"])
    ids = tokenizer(request["text"])["input_ids"]
    states = model(torch.tensor([ids])).last_hidden_state[0]
    pooled = {"mean": states.mean(0), "first": states[0], "last": states[-1]}
    vectors = {name: (vector / vector.norm()).tolist() for name, vector in pooled.items()}
    json.dump({"token_ids": ids} | vectors, sys.stdout)
