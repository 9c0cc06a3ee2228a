"""Records every allocation and free that PyTorch makes in a job, as FOLDER/JOB.csv.

The jobs with random sizes take a seed after a dash, as in sort_tables-11.
"""

import argparse
import gc
import random
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch


def resnet50_train() -> None:
    import torchvision

    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(6):
        optimizer.zero_grad()
        model(torch.randn(96, 3, 224, 224, device="cuda")).sum().backward()
        optimizer.step()


def gpt2_train_ragged() -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for length in (200, 731, 388, 902, 517, 1024, 264, 640, 845, 451):
        tokens = torch.randint(50000, (8, length), device="cuda")
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()


def llama_decode() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=6, num_attention_heads=16
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).half()
    prompts = torch.randint(30000, (64, 256), device="cuda")
    model.generate(prompts, max_new_tokens=100, min_new_tokens=100, do_sample=False, pad_token_id=0)


def sort_tables(seed: int = 1) -> None:
    """Filters, sorts and groups tables of 10 thousand to 50 million rows; some results live on."""
    rng = random.Random(seed)
    results: dict[int, tuple[torch.Tensor, ...]] = {}
    for _ in range(120):
        rows = int(10 ** rng.uniform(4, 7.7))
        keys = torch.randint(rows // 4, (rows,), device="cuda")
        values = torch.rand(rows, device="cuda")
        wanted = values < rng.uniform(0.1, 0.9)
        keys, order = keys[wanted].sort()
        values = values[wanted][order]
        results[rng.randrange(12)] = (values, *keys.unique_consecutive(return_counts=True))


def mixed_batches(seed: int = 2) -> None:
    """Trains and evaluates a transformer encoder on batches of very different shapes."""
    rng = random.Random(seed)
    with torch.device("cuda"):
        layers = (torch.nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(6))
        model = torch.nn.Sequential(*layers)
    for step in range(30):
        shape = (rng.choice((1, 3, 8, 20, 48, 96)), rng.randint(32, 384), 512)
        with torch.set_grad_enabled(step % 3 != 2):
            loss = model(torch.randn(shape, device="cuda")).square().mean()
        if loss.requires_grad:
            model.zero_grad()
            loss.backward()


JOBS: dict[str, Callable[..., None]] = {
    job.__name__: job
    for job in (resnet50_train, gpt2_train_ragged, llama_decode, sort_tables, mixed_batches)
}


def record(job: str) -> list[str]:
    torch.manual_seed(0)
    torch.cuda.memory._record_memory_history(context=None, max_entries=2_000_000)
    name, *seed = job.split("-")
    JOBS[name](*map(int, seed))
    gc.collect()

    rows = ["op,id,bytes"]
    live: dict[int, str] = {}
    count = 0
    for event in torch.cuda.memory._snapshot()["device_traces"][0]:
        if event["action"] == "alloc":
            live[event["addr"]] = f"{count},{event['size']}"
            rows.append(f"a,{live[event['addr']]}")
            count += 1
        elif event["action"] == "free_requested" and event["addr"] in live:
            rows.append(f"f,{live.pop(event['addr'])}")
    return rows + [f"f,{array}" for array in live.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="+", help=", ".join(JOBS))
    args = parser.parse_args()
    for job in args.jobs:
        if not re.fullmatch(r"(sort_tables|mixed_batches)-\d+", job) and job not in JOBS:
            parser.error(f"there is no job {job}; the jobs are: {', '.join(JOBS)}")
    args.folder.mkdir(parents=True, exist_ok=True)

    # A process a job: each starts from an empty allocator, and they run side by side.
    first, *others = args.jobs
    children = [subprocess.Popen([sys.executable, __file__, args.folder, job]) for job in others]
    (args.folder / f"{first}.csv").write_text("\n".join(record(first)) + "\n")
    sys.exit(sum(child.wait() != 0 for child in children))


if __name__ == "__main__":
    main()
