"""What transformers makes of a question about a picture: JSON in on standard input, JSON out.

In:  {"model": folder, "picture": file, "question": text, "steps": N}
Out: the prompt's token ids with null for the picture's, and the top tokens of N greedy steps.
"""

import json
import sys

import torch
import transformers
from PIL import Image
from reference import greedy_steps

if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    request = json.load(sys.stdin)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        request["model"], dtype=torch.float32
    )
    # Pillow scales as the engine does. The server does not download the file that has the length.
    processor = transformers.AutoProcessor.from_pretrained(
        request["model"], backend="pil", image_seq_len=model.model.image_seq_len
    )
    parts = [{"type": "image"}, {"type": "text", "text": request["question"]}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(text=prompt, images=[Image.open(request["picture"])], return_tensors="pt")
    ids = inputs["input_ids"][0].tolist()
    steps = greedy_steps(
        model, processor.tokenizer, ids, request["steps"], pixel_values=inputs["pixel_values"]
    )
    known = [None if token == model.config.image_token_id else token for token in ids]
    json.dump({"token_ids": known, "steps": steps}, sys.stdout)
