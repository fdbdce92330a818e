"""Small models, and a comparison of distributed training with one eager process."""

import copy

import torch
import torch.distributed as dist
import transformers
from torch import nn

import fulmen
from checks import assert_same, names
from fulmen.distributed import clip_grad_norm_, full_state_dict, pipeline_step

STEPS, BATCH, VOCABULARY = 5, 8, 24


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 16), nn.Linear(16, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Its width divides unevenly, its head is tied, and it has a parameter with no dimensions and an unused layer."""

    def __init__(self, width=7, depth=4):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.head.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, input_ids, labels=None):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x) * self.head.scale
        return (
            logits if labels is None else {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}
        )


def llama(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**{**sizes, "num_hidden_layers": 2, "vocab_size": VOCABULARY, **changes})
    return transformers.LlamaForCausalLM(config)


def batch(step, length=6):
    ids = torch.randint(VOCABULARY, (BATCH, length), generator=torch.Generator().manual_seed(step))
    return {"input_ids": ids, "labels": ids.roll(1, 1)}


def share(inputs, group):
    """This rank's rows. With no group, all ranks have all."""
    return {k: v.chunk(group.size())[group.rank()] for k, v in inputs.items()} if group else inputs


def mean(value, group):
    total = value.detach().clone()
    if group:
        dist.all_reduce(total, group=group)
    return total / (group.size() if group else 1)


def strict(model, *plugins):
    return fulmen.compile(model, plugins=list(plugins), fullgraph=True)


def adam(model):
    """With the ops that it uses on a GPU."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02, eps=1e-3, foreach=True)


def backward(model, inputs):
    loss = model(**inputs)["loss"]
    loss.backward()
    return loss


def pipelined(model, inputs):
    return pipeline_step(model, **inputs)


def train(model, optimizer, steps, data=None, run=backward, batches=batch):
    """Gives the loss and the gradient's norm at each step."""
    device = next(model.parameters()).device
    history = []
    for step in steps:
        loss = run(model, {key: value.to(device) for key, value in share(batches(step), data).items()})
        history.append((mean(loss, data), clip_grad_norm_(model, 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    return history


def compare(model, distribute, data=None, run=backward, reference_run=backward, dtype=None, **options):
    """`data` is the group among which the batch is divided. Gives the distributed model."""
    reference = copy.deepcopy(model)
    compiled = distribute(model)
    got = train(compiled, adam(compiled), range(STEPS), data, run, **options)
    want = train(reference, adam(reference), range(STEPS), None, reference_run, **options)
    assert_same(got, want, dtype=dtype)
    assert_same_state(compiled, reference, dtype)
    return compiled


def assert_same_state(model, reference, dtype=None):
    got, want = full_state_dict(model), reference.state_dict()
    assert got.keys() == want.keys()
    assert_same([got[key] for key in want], [value.cpu() for value in want.values()], dtype=dtype)


def forward_names(compiled):
    return names(fulmen.last_traces(compiled)[-1])


def backward_names(compiled):
    return names(fulmen.last_backward_traces(compiled)[-1])


def overlapped_products(trace, kind):
    """For each collective of that kind, how many matrix products run between its start and its wait."""
    lines, counts = trace.bound_symbols, []
    for start, line in enumerate(lines):
        if line.sym.name == kind:
            end = next(i for i, x in enumerate(lines) if x.sym.name == "wait" and x.args[0] is line.output)
            counts.append(sum(x.sym.name in ("mm", "linear", "addmm") for x in lines[start:end]))
    return counts
