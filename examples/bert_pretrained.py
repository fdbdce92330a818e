"""Pretrained BERT fills in masked words. Downloads 440 MB from Hugging Face on the first run."""

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import fulmen
from agreement import TOLERANCES, check_agreement
from common import DEVICE, summarize

NAME = "google-bert/bert-base-uncased"
SENTENCES = ["The capital of France is [MASK].", "After the lightning, we heard the [MASK] roll across the valley."]

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForMaskedLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(DEVICE)

compiled = fulmen.compile(model, fullgraph=True)
with torch.no_grad():
    actual, expected = compiled(**inputs), model(**inputs)
error = check_agreement(actual, expected, TOLERANCES[torch.float32])

guesses = actual.logits[inputs.input_ids == tokenizer.mask_token_id].argmax(-1)
for sentence, guess in zip(SENTENCES, guesses, strict=True):
    print(sentence.replace("[MASK]", f"[{tokenizer.decode(guess)}]"))
summarize(NAME, compiled, error)
