"""Builds the workloads on pretrained models, which are downloaded from Hugging Face unless they are to be small."""

import torch

from benchmarks.workloads import models
from benchmarks.workloads.cases import Case, Inference

TEXT = "Lightning heats the air around it so quickly that the air bursts outwards, and we hear that as thunder. "


def bert_base(dtype: torch.dtype, small: bool) -> Case:
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    if small:
        return models.bert(dtype, small)
    name = "google-bert/bert-base-uncased"
    inputs = AutoTokenizer.from_pretrained(name)(TEXT * 5, padding="max_length", max_length=128, return_tensors="pt")
    return Inference(AutoModelForMaskedLM.from_pretrained(name, dtype=dtype).eval(), dict(inputs))


def gpt2_generation(dtype: torch.dtype, small: bool) -> Case:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if small:
        return models.gpt2_generation(dtype, small)
    name = "openai-community/gpt2"
    case = models.generation(AutoModelForCausalLM.from_pretrained(name, dtype=dtype), 1, 8, small)
    prompt = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :8]
    case.inputs.update(input_ids=prompt, max_new_tokens=32, eos_token_id=None)
    return case
