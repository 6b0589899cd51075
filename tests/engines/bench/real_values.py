"""Makes the statistics behind the benchmarks' values: `python -m tests.engines.bench.real_values`.

It downloads distilgpt2 and trains it with AdamW on the text of Python's language reference. It then prints
how far the real state and a generated one of the same shapes compress.
"""

import collections
import json
from pydoc_data.topics import topics

import numpy as np
import torch
import zstandard

from engines.bench.harness.values import STATISTICS, realistic, role_of

MODEL, STEPS, BATCH = "distilbert/distilgpt2", 40, (2, 64)
# A mixture of all six blocks would vary more than any real tensor does.
BLOCK = 3
SAMPLE = 1 << 22


def trained_state():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    text = " ".join(" ".join(topics.values()).split())[:100_000]
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for batch in ids[: STEPS * BATCH[0] * BATCH[1]].view(STEPS, *BATCH):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {
        f"{kind}.{name}": (weight.detach() if kind == "model" else optimizer.state[weight][kind]).flatten()
        for kind in ("model", "exp_avg", "exp_avg_sq")
        for name, weight in model.transformer.named_parameters()
    }


def statistics_of(tensor):
    # Zeros come only from positions that the short batches never reach.
    values = tensor.numpy()[tensor.numpy() != 0]
    shares = np.bincount(values.view(np.uint32) >> 23 & 0xFF) / len(values)
    counts = np.rint(shares * 10_000).astype(int)
    lowest = int(np.flatnonzero(counts)[0])
    negative = round(float((values < 0).mean()), 2)
    return {"negative": negative, "lowest": lowest - 127, "counts": np.trim_zeros(counts).tolist()}


def compressed_shares(tensors):
    """What is left of the bytes after zstd on each value's top byte, and after zstd on all of them."""
    entropy_only = zstandard.ZstdCompressionParameters(
        strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7
    )
    on_top, on_all = zstandard.ZstdCompressor(compression_params=entropy_only), zstandard.ZstdCompressor(1)
    sizes = collections.Counter()
    for tensor in tensors:
        data = tensor.flatten()[:SAMPLE].view(torch.uint8).numpy()
        top, scale = data[tensor.itemsize - 1 :: tensor.itemsize].tobytes(), tensor.nbytes / len(data)
        sizes["raw"] += tensor.nbytes
        sizes["top"] += scale * (len(on_top.compress(top)) + len(data) - len(top))
        sizes["all"] += scale * len(on_all.compress(data))
    return sizes["top"] / sizes["raw"], sizes["all"] / sizes["raw"]


def main():
    state = trained_state()
    lines = [
        f"{json.dumps(role_of(name))}: {json.dumps(statistics_of(tensor))}"
        for name, tensor in state.items()
        if ".h." not in name or f".h.{BLOCK}." in name
    ]
    STATISTICS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    weights = {name: tensor.bfloat16() for name, tensor in state.items() if name.startswith("model.")}
    bits = np.random.SFC64(0)
    for title, real in (("Weights and moments in fp32", state), ("Weights in bf16", weights)):
        generated = (realistic(name, tensor.shape, tensor.dtype, bits) for name, tensor in real.items())
        for kind, tensors in (("real", real.values()), ("generated", generated)):
            print(
                "{}, {}: top byte {:.3f}, all bytes {:.3f}".format(title, kind, *compressed_shares(tensors))
            )


if __name__ == "__main__":
    main()
