"""What transformers makes of some chats: JSON in on standard input, JSON out.

In:  {"models": [path, ...], "chats": [messages, ...], "steps": N}
Out: for each model, for each chat, its token ids and the top tokens of N greedy steps.
"""

import json
import sys

import torch
import transformers

TOP = 20


def greedy_steps(
    model: transformers.PreTrainedModel,
    tokenizer: transformers.PreTrainedTokenizerFast,
    ids: list[int],
    steps: int,
    **inputs: torch.Tensor,
) -> list[list[dict[str, object]]]:
    output = model.generate(
        torch.tensor([ids]),
        do_sample=False,
        max_new_tokens=steps,
        output_logits=True,
        return_dict_in_generate=True,
        **inputs,
    )
    tops = [logits[0].log_softmax(-1).topk(TOP) for logits in output.logits]
    return [
        [
            {"token": tokenizer.decode([token]), "logprob": logprob}
            for token, logprob in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]
        for top in tops
    ]


def answers(path: str, chats: list[list[dict[str, str]]], steps: int) -> list[dict[str, object]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    # AutoTokenizer may rebuild the pre-tokenizer from its class; this one reads tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path)
    automatic = transformers.AutoTokenizer.from_pretrained(path)
    results: list[dict[str, object]] = []
    for chat in chats:
        ids, automatic_ids = (
            each.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            for each in (tokenizer, automatic)
        )
        tops = greedy_steps(model, tokenizer, ids, steps)
        results.append({"token_ids": ids, "auto_token_ids": automatic_ids, "steps": tops})
    return results


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    request = json.load(sys.stdin)
    results = [answers(path, request["chats"], request["steps"]) for path in request["models"]]
    json.dump(results, sys.stdout)
