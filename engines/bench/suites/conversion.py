"""Measure import and export on a 1.5 GB checkpoint: peak memory, and time beside zero_to_fp32.py.

    python benchmarks/convert.py FOLDER [--only memory|speed] [--rounds 3]

It needs DeepSpeed and transformers, and 8 GB in FOLDER. On the first run DeepSpeed trains GPT-2 small there
for a step, at stage 2 in bf16 on two CPU ranks. Each measurement is a new process. The exit status is 1 if a
conversion takes 500 MB or more, or if DeepSpeed's script is faster than `export` or gives other weights.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

SHARD = "200MB"
MEMORY_LIMIT_MB = 500


def train(folder):
    import deepspeed
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    deepspeed.init_distributed("gloo")
    model = GPT2LMHeadModel(GPT2Config(architectures=["GPT2LMHeadModel"]))
    zero = {"stage": 2, "reduce_bucket_size": 50_000_000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "bf16": {"enabled": True}}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )
    tokens = torch.arange(4)[None]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder)
    if engine.global_rank == 0:
        model.config.save_pretrained(folder)


def resident_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def child(action, source, out, options):
    """Run one conversion, and print what it took once its modules were imported."""
    if action == "train":
        return train(source)
    from engines.convert import export_checkpoint, import_checkpoint

    convert = import_checkpoint if action == "import" else export_checkpoint
    warnings.simplefilter("ignore")
    before, start = resident_mb("VmRSS"), time.perf_counter()
    convert(source, out, **options)
    print("\n" + json.dumps({"work": time.perf_counter() - start, "memory": resident_mb("VmHWM") - before}))


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def measure(action, source, out, **options):
    remove(out)
    call = json.dumps([action, str(source), str(out), options])
    return json.loads(python(__file__, "--child", call).splitlines()[-1])


def memory(folder):
    peaks = {"import from deepspeed": measure("import", folder / "deepspeed", folder / "ours")}
    for to in ("hf", "torch", "colossalai", "dcp"):
        shards = {} if to == "torch" else {"max_shard_size": SHARD}
        out = folder / f"export-{to}"
        peaks[f"export to {to}"] = measure("export", folder / "ours", out, to=to, **shards)
        peaks[f"import from {to}"] = measure("import", out, folder / "again")
        remove(out)
    print(f"{'':24}{'MB beyond imports':>20}{'seconds':>10}")
    for name, figures in peaks.items():
        print(f"{name:24}{figures['memory']:20.0f}{figures['work']:10.1f}")
    return all(figures["memory"] < MEMORY_LIMIT_MB for figures in peaks.values())


def speed(folder, rounds):
    source, ours, out = folder / "deepspeed", folder / "ours", folder / "out"
    load, export = ("-m", "engines", "import", source, ours), ("-m", "engines", "export")
    to_hf = (out, "--to", "hf", "--max-shard-size", SHARD)
    script = (source / "zero_to_fp32.py", source, out, "--safe_serialization", "--max_shard_size", SHARD)
    routes = {
        "zero_to_fp32.py": [script],
        "export": [(*export, source, *to_hf)],
        "import --weights-only, then export": [(*load, "--weights-only"), (*export, ours, *to_hf)],
        "import, then export": [load, (*export, ours, *to_hf)],
    }
    times, equal = {name: [] for name in routes}, True
    for _ in range(rounds):
        for name, commands in routes.items():
            remove(ours)
            remove(out)
            start = time.perf_counter()
            for command in commands:
                python(*command)
            times[name].append(time.perf_counter() - start)
            if name == "zero_to_fp32.py":
                remove(folder / "theirs")
                out.rename(folder / "theirs")
            else:
                equal = equal and same_weights(out, folder / "theirs")
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    print(f"DeepSpeed to Hugging Face, whole commands, seconds, median of {rounds}")
    for name, seconds in medians.items():
        print(f"{name:36}{seconds:8.1f}")
    print("The weights are", "bit-equal." if equal else "DIFFERENT.")
    return equal and medians["export"] < medians["zero_to_fp32.py"]


def same_weights(ours, theirs):
    from safetensors.torch import load_file

    a, b = (
        {k: v for file in f.glob("*.safetensors") for k, v in load_file(file).items()} for f in (ours, theirs)
    )
    return b.keys() - a.keys() <= {"lm_head.weight"} and all(a[key].equal(b[key]) for key in a)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=("memory", "speed"))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder
    if not (folder / "deepspeed/config.json").exists():
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
        ]
        call = json.dumps(["train", str(folder / "deepspeed"), None, None])
        subprocess.run([*launch, __file__, "--child", call], check=True, stdout=subprocess.DEVNULL)
    met = [
        arguments.only == "speed" or memory(folder),
        arguments.only == "memory" or speed(folder, arguments.rounds),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(child(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--child"] else main())
