"""transformers' BERT-large as a masked language model, with random weights and a padded input."""

import torch
from transformers import AutoModelForMaskedLM, BertConfig

import fulmen
from agreement import check_agreement
from common import DEVICE, DTYPE, ON_GPU, TOLERANCE, summarize

config = BertConfig(
    hidden_size=1024 if ON_GPU else 64,
    intermediate_size=4096 if ON_GPU else 256,
    num_hidden_layers=24 if ON_GPU else 2,
    num_attention_heads=16 if ON_GPU else 4,
    vocab_size=30522 if ON_GPU else 512,
)
torch.manual_seed(0)
with DEVICE:
    model = AutoModelForMaskedLM.from_config(config, dtype=DTYPE).eval()
    tokens = torch.randint(config.vocab_size, (1, 128))
    mask = (torch.arange(128) < 100).long().unsqueeze(0)

compiled = fulmen.compile(model, fullgraph=True)
with torch.no_grad():
    actual = compiled(input_ids=tokens, attention_mask=mask)
    expected = model(input_ids=tokens, attention_mask=mask)

summarize("BERT", compiled, check_agreement(actual, expected, TOLERANCE))
