"""A small GPT, trained from raw text on any number of ranks. Run it again, on other ranks too, and it resumes.

torchrun --nproc-per-node 2 examples/gpt_job.py books.jsonl code.jsonl --weights 3 1
"""

import argparse
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch import nn
from torch.nn.functional import cross_entropy

import stoker


class GPT(nn.Module):
    def __init__(self, vocabulary, length, width, layers, heads=4):
        super().__init__()
        self.tokens, self.positions, self.heads = nn.Embedding(vocabulary, width), nn.Embedding(length, width), heads
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, input_ids, position_ids, segment_ids):
        # A token sees the earlier ones of its own document.
        hidden = ~(segment_ids[:, :, None] == segment_ids[:, None, :]).tril().repeat_interleave(self.heads, 0)
        x = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            x = block(x, hidden)
        return self.norm(x) @ self.tokens.weight.T


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", nargs="+", help="files of text, or of JSON Lines with a field `text`")
parser.add_argument("--weights", nargs="+", type=float, help="each one's share of the tokens; default: equal")
parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name on the Hub, or a tokenizer.json")
parser.add_argument("--eos", default="<|endoftext|>")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--rows", type=int, default=12, help="in a step, on all ranks together")
parser.add_argument("--checkpoint", type=Path, default=Path("gpt.pt"))
parser.add_argument("--quick", action="store_true", help="a tiny model on short rows")
options = parser.parse_args()
length, width, layers = (32, 16, 1) if options.quick else (256, 256, 4)

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
if options.rows % world_size:
    parser.error(f"--rows must be a multiple of the {world_size} ranks")

tokenizer = (Tokenizer.from_file if os.path.isfile(options.tokenizer) else Tokenizer.from_pretrained)(options.tokenizer)
tokenize = stoker.text.Tokenize(tokenizer, eos=options.eos)
sources = [stoker.open(path).map(tokenize).shuffle().pack(length).shuffle().repeat() for path in options.data]
rows = stoker.mix(sources, options.weights or [1] * len(sources))
loader = stoker.Loader(rows.batch(options.rows // world_size), device=device)

torch.manual_seed(0)
model = GPT(tokenizer.get_vocab_size(), length, width, layers).to(device)
optimizer, done = torch.optim.AdamW(model.parameters(), 1e-3), 0
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint, device)
    done = saved["step"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])
parallel = nn.parallel.DistributedDataParallel(model)

for step, batch in enumerate(islice(loader, max(0, options.steps - done)), done + 1):
    labels = stoker.text.causal_lm_inputs(batch)["labels"][:, 1:]
    total = cross_entropy(parallel(**batch)[:, :-1].flatten(0, 1), labels.flatten(), reduction="sum")
    # The mean is over the labels of all ranks, so that their number does not change it.
    dist.all_reduce(sums := torch.stack([total.detach(), (labels != -100).sum()]))
    (total * world_size / sums[1]).backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and (step % 100 == 0 or step == options.steps):
        print(f"step {step}: loss {sums[0] / sums[1]:.4f}", flush=True)
        partial = options.checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, partial)
        partial.replace(options.checkpoint)

if rank == 0:
    print(loader.explain())
loader.close()
dist.destroy_process_group()
