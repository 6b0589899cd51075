"""The Python in the manual is run as printed, each block after the set-up that it takes for granted."""

import ctypes
import multiprocessing
import multiprocessing.util
import os
import re
import sys
import types
from pathlib import Path

import pytest
import torch

from engines.testing import run_ranks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]

TOY = """
import pathlib, shutil, torch, engines
from zero_core import ZeroPlugin
class Toy(torch.nn.Linear):
    def forward(self, x):
        import types
        return types.SimpleNamespace(loss=super().forward(x).square().mean())
model = Toy(4, 2)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
dataset = [{"x": torch.randn(4)} for _ in range(48)]
pathlib.Path("train.yaml").write_text("zero: {stage: 2}\\ncheckpoint: {directory: checkpoints}")
"""
LLAMA = """
import peft, torch, transformers, engines
from transformers import LlamaForCausalLM
from zero_core import ZeroPlugin
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())
"""
PLUGIN = 'zero = ZeroPlugin(stage={}, checkpoint={{"directory": "checkpoints"}})\n'
SAVED = "assert engines.Checkpointer('checkpoints').steps()"
PREEMPTED = """
import signal
state, steps = {"model": model}, 100
def train_one_step():
    signal.raise_signal(signal.SIGTERM)
"""
BEFORE_A_CHANGE = """
import torch, engines
old = torch.nn.ModuleDict({"embed": torch.nn.Embedding(1000, 8), "encoder": torch.nn.Linear(8, 8)})
optimizer = torch.optim.AdamW(old.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
old.encoder(old.embed(torch.arange(4))).sum().backward()
optimizer.step(), scheduler.step()
with engines.Checkpointer("run") as ckpt:
    ckpt.save(1, {"model": old, "optimizer": optimizer, "scheduler": scheduler, "vocab": 1000})
"""
LAUNCHED = """
import os
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="1")
"""
LIGHTNING = """
import lightning, torch
class MyModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
model, loader = MyModule(), torch.utils.data.DataLoader(torch.ones(2, 2))
"""
TRAINER = """
from engines.hosts.trainer import EngineTrainer
data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
args = transformers.TrainingArguments("out", max_steps=1, save_steps=1, use_cpu=True)
EngineTrainer(model=model, args=args, train_dataset=data).train()
"""

# By a phrase of the block: what runs before it, what must hold after it, and on how many ranks.
SCENES = {
    'with ZeroPlugin("train.yaml")': (TOY, SAVED, 1),
    "tokenizer=tokenizer": (
        TOY
        + "from tests.engines.state.test_tokenizers import small_tokenizer\ntokenizer = small_tokenizer()",
        "assert 'tokenizer.json' in engines.load('checkpoints/step-00000001')['tokenizer']",
        1,
    ),
    "ckpt.should_stop": (TOY + PREEMPTED, "assert engines.Checkpointer('checkpoints').steps() == [step]", 1),
    "ckpt.follow(": (
        TOY
        + "engines.save({'model': model}, 'checkpoints/step-00000007')\n"
        + "def evaluate(model):\n    engines.loading.following.polls = lambda *pauses: [600]",
        "assert step == 7",
        1,
    ),
    '"pending": 4': (
        TOY + "def evaluate(model): return 0.5",
        "assert engines.read_history('checkpoints').events[1].metrics == {'val_loss': 0.5}",
        1,
    ),
    '"local_path": local_path': (
        "import torch\nlocal_path, state, steps = f'node{torch.distributed.get_rank()}', {}, 20\n"
        "def train_one_step(): pass",
        "assert engines.Checkpointer('checkpoints').steps()[-1] == 20",
        2,
    ),
    "ckpt.peek()": (
        BEFORE_A_CHANGE,
        "assert step == scheduler.last_epoch == 1 and model.embed.weight[:1000].equal(old.embed.weight)",
        1,
    ),
    "class Progress": ("", "", 1),
    'with engines.Checkpointer("checkpoints"': (TOY, SAVED, 1),
    "FolderWriter(collective": (TOY, "assert list(engines.load('best')) == ['model', 'optimizer']", 1),
    "register_codec": ("", "", 1),
    "while loader.epoch < 3": (
        TOY + PLUGIN.format(1) + "zero.configure(model, optimizer)",
        "assert loader.epoch == 3",
        1,
    ),
    'torch.device("meta")': (
        LLAMA
        + PLUGIN.format(3)
        + "engines.save({'model': model}, 'pretrained/step-00000000')\nbefore = model.state_dict()",
        "assert all(torch.equal(value, before[key]) for key, value in model.full_state_dict().items())",
        1,
    ),
    "zero.enable_lora(": (LLAMA + PLUGIN.format(2), "peft.PeftConfig.from_pretrained('adapter')", 1),
    "zero.pipeline_step(": (
        LLAMA + 'dataset = [dict.fromkeys(("input_ids", "labels"), torch.arange(4))] * 8',
        SAVED,
        4,
    ),
    "tp_plan=plan": (
        LLAMA,
        "assert model.module.model.layers[0].mlp.up_proj.weight.placements[0].is_shard()",
        2,
    ),
    "import_checkpoint(": (
        LLAMA + "model.save_pretrained('old-run')",
        "LlamaForCausalLM.from_pretrained('release')",
        1,
    ),
    'model.save_pretrained("release"': (
        LLAMA + PLUGIN.format(2) + "model, optimizer = zero.configure(model, optimizer)",
        "LlamaForCausalLM.from_pretrained('release')",
        1,
    ),
    "wait_replicated": (
        "import engines, torch\nstep, state, node = 1, {}, f'node{torch.distributed.get_rank()}'\n"
        "writer = {'type': 'nebula', 'local_path': node, 'replicas': 1}\n"
        "ckpt = engines.Checkpointer('checkpoints', writer=writer)",
        "assert handle.replicated()",
        2,
    ),
    "wait_persisted": (
        "import engines\nstep, state = 1, {}\n"
        "ckpt = engines.Checkpointer('checkpoints', writer={'type': 'nebula', 'local_path': 'tier'})",
        SAVED,
        1,
    ),
    "EngineAccelerator(": (TOY + LAUNCHED, "assert 'optimizer' in engines.load('state')", 1),
    "EngineModelParallelStrategy(": (
        LAUNCHED + LIGHTNING + "MyModule.configure_model = lambda self: None",
        "import engines\nassert engines.load(trainer.checkpoint_callback.best_model_path)['epoch'] == 2",
        1,
    ),
    "EngineCheckpointIO": (LIGHTNING, "assert isinstance(model, MyModule)", 1),
    "from engines.hosts import dcp": (TOY, "assert 'model' in engines.load('checkpoints/latest')", 1),
    "EngineTrainer(": (LLAMA + TRAINER, "LlamaForCausalLM.from_pretrained('release')", 1),
}
# Other tests run the tutorial and the guides' add-ons, and DeepSpeed and torchtitan have make targets.
RUN_ELSEWHERE = (
    "tutorial.md",
    "writing-an-engine.md",
    "compression.md",
    "FORMAT = Format(",
    "deepspeed.initialize",
    "hosts.torchtitan",
)

BLOCKS = [
    pytest.param(
        code,
        id=f"{page.parent.name}/{page.name}-{index}",
        marks=() if page.name == "README.md" else pytest.mark.slow,
    )
    for page in PAGES
    for index, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))
    if not any(mark == page.name or mark in code for mark in RUN_ELSEWHERE)
]


def play(folder, program):
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # As in a script.
    os.dup2(os.open(f"stderr-{os.getpid()}", os.O_WRONLY | os.O_CREAT), 2)
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(program, vars(script))
    # dill holds on to the modules like this, and the exit then empties them while objects still live.
    sys.held_modules = dict(sys.modules)
    # A forked process would skip the interpreter's exit.
    multiprocessing.util.Finalize(None, leave, exitpriority=-100)


def leave():
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    ctypes.pythonapi.Py_Exit(0)


def run_example(folder, program, ranks):
    try:
        run_ranks(play, ranks, folder, program)
    finally:
        printed = "".join(path.read_text() for path in folder.glob("stderr-*"))
        print(printed, file=sys.stderr)
    assert not re.search("Exception ignored|Traceback|Error in atexit|leaked", printed), printed


def test_an_example_fails_if_its_exit_prints_an_error(tmp_path):
    program = "import os\nclass Late:\n    def __del__(self): os.getcwd(1)\nlate = Late()"
    with pytest.raises(AssertionError, match="Exception ignored"):
        run_example(tmp_path, program, 1)


@pytest.mark.parametrize("code", BLOCKS)
def test_an_example_runs(tmp_path, code):
    scenes = [scene for phrase, scene in SCENES.items() if phrase in code]
    assert scenes, "add this example to SCENES"
    before, after, ranks = scenes[0]
    run_example(tmp_path, f"{before}\n{code}\n{after}", ranks)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                anchor
            )
